//! `/sessions/{id}/mcp`

use utoipa_axum::router::OpenApiRouter;

pub fn router() -> OpenApiRouter<super::AppState> {
    OpenApiRouter::new()
}
