//! Every route, and the specification that is generated from them.

use axum::extract::{OriginalUri, Request, State};
use axum::http::{HeaderValue, Method};
use axum::{Router, middleware};
use moorage_protocol::failure::{Code, Failure};
use serde::Serialize;
use tower::Layer;
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer, ExposeHeaders};
use tower_http::normalize_path::NormalizePathLayer;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::{OpenApi, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{
    ApiError, AppState, ErrorBody, agents, auth, docs, drain, keys, links, mcp, metrics, openai, profiles, sessions,
    sign_in, storage, trace, usage,
};

#[derive(OpenApi)]
#[openapi(
    info(title = "moorage", description = "Real coding agents, each in its own sandbox, behind OpenAI's API."),
    components(schemas(ErrorBody))
)]
struct Document;

/// The routes that need a key.
fn keyed() -> OpenApiRouter<AppState> {
    OpenApiRouter::new()
        .merge(openai::router())
        .merge(agents::router())
        .merge(sessions::router())
        .merge(mcp::router())
        .merge(keys::router())
        .merge(sign_in::keyed())
        .merge(profiles::router())
        .merge(links::keyed())
        .merge(metrics::router())
        .merge(usage::router())
        .merge(storage::router())
}

/// The routes that need none, or that also take something else in its place.
fn open() -> OpenApiRouter<AppState> {
    OpenApiRouter::with_openapi(Document::openapi())
        .routes(routes!(health))
        .routes(routes!(readiness))
        .merge(links::open())
        .merge(sign_in::open())
        .merge(sessions::ticketed())
}

/// The OpenAPI document.
pub fn specification() -> utoipa::openapi::OpenApi {
    let mut document = open().merge(keyed()).into_openapi();
    // OpenAPI has no notation for a parameter that spans slashes.
    let paths = std::mem::take(&mut document.paths.paths);
    document.paths.paths = paths.into_iter().map(|(path, item)| (path.replace("{*", "{"), item)).collect();
    docs::add_examples(&mut document);
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("key", bearer);
    document.security = Some(vec![SecurityRequirement::new("key", [""; 0])]);
    document
}

pub fn router(state: AppState) -> Router {
    let keyed = keyed().route_layer(middleware::from_fn_with_state(state.clone(), auth::authenticate));
    let mut api = Router::from(open().merge(keyed))
        .route("/openapi.json", axum::routing::get(async || axum::Json(specification())))
        .merge(docs::router())
        .merge(crate::console::router())
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn(crate::heavy::by_body))
        .layer(middleware::from_fn(metrics::count))
        .with_state(state.clone());
    if crate::telemetry::is_enabled() {
        api = api.layer(middleware::from_fn(trace::in_span));
    }
    // A router's own layers run after routing, which is too late to change the path.
    let router = Router::new().fallback_service(NormalizePathLayer::trim_trailing_slash().layer(api));
    trace::with_request_ids(match cors(&state.config().cors_origins) {
        Some(cors) => router.layer(cors),
        None => router,
    })
    .layer(middleware::map_request(drain::on_drop))
}

fn cors(origins: &[String]) -> Option<CorsLayer> {
    let allowed = match origins {
        [] => return None,
        _ if origins.iter().any(|origin| origin == "*") => AllowOrigin::any(),
        _ => AllowOrigin::list(origins.iter().filter_map(|origin| HeaderValue::from_str(origin).ok())),
    };
    let layer = CorsLayer::new().allow_origin(allowed).expose_headers(ExposeHeaders::any());
    Some(layer.allow_methods(AllowMethods::mirror_request()).allow_headers(AllowHeaders::mirror_request()))
}

#[derive(Serialize, ToSchema)]
struct Healthy {
    status: &'static str,
    version: &'static str,
}

/// Whether the gateway is up.
#[utoipa::path(get, path = "/healthz", tag = "gateway", security(()), responses((status = 200, body = Healthy)))]
async fn health() -> axum::Json<Healthy> {
    axum::Json(Healthy { status: "ok", version: moorage_protocol::VERSION })
}

/// Whether the gateway should be sent requests
///
/// A replica should not while it is out of touch with its database.
#[utoipa::path(get, path = "/readyz", tag = "gateway", security(()),
    responses((status = 200, body = Healthy), (status = 503, body = ErrorBody)))]
async fn readiness(State(state): State<AppState>) -> Result<axum::Json<Healthy>, ApiError> {
    if !state.cluster.is_in_touch() {
        return Err(Failure::new(Code::ReplicaUnavailable, "The gateway cannot reach its database.").into());
    }
    Ok(health().await)
}

async fn no_route(request: Request) -> ApiError {
    let path = request.uri().path();
    let after_version = path.rsplit("/v1").next().unwrap_or(path);
    let is_openais =
        ["/chat/completions", "/responses", "/models"].iter().any(|route| after_version.starts_with(route));
    let advice = if is_openais && path != format!("/v1{after_version}") {
        let host = request.headers().get("host").and_then(|host| host.to_str().ok()).unwrap_or("HOST");
        format!("The base URL must end in /v1, once: http://{host:.200}/v1")
    } else {
        "The routes are listed at /docs".to_owned()
    };
    Failure::new(Code::NotFound, format!("There is no route {} {path:.200}. {advice}", request.method())).into()
}

async fn wrong_method(method: Method, OriginalUri(uri): OriginalUri) -> ApiError {
    Failure::new(Code::MethodNotAllowed, format!("{:.200} does not take {method}.", uri.path())).into()
}
