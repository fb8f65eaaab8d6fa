//! OpenAI's APIs: wire shapes become turns, and events become frames.

pub fn router() -> utoipa_axum::router::OpenApiRouter<super::AppState> {
    utoipa_axum::router::OpenApiRouter::new()
}
