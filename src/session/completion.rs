//! One call of a profile's model, with no session and no sandbox.

use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::turn::Message;

use super::Sessions;
use crate::access::Caller;
use crate::config::{Choice, Provider};
use crate::egress::{Api, Completion, ModelCall};
use crate::id::SessionId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelSize {
    /// The provider's `small_model`.
    Small,
    /// The model that the request or its profile names.
    Main,
}

impl Sessions {
    /// Asks the model of `choice` once, and charges the call to the caller's key and to `session`. The last of
    /// `messages` must not be the assistant's. If the model of that size is refused, the other is asked.
    pub async fn complete(
        &self,
        caller: &Caller,
        session: Option<&SessionId>,
        choice: &Choice,
        size: ModelSize,
        system: &str,
        messages: &[Message],
    ) -> Result<Completion, Failure> {
        let profile = &choice.profile;
        caller.check_profile(&profile.name)?;
        let no_model = || Failure::invalid("model", format!("The profile `{}` has no model to call.", profile.name));
        let provider = profile.provider.as_deref().ok_or_else(no_model)?;
        provider.check_key()?;
        let account = self.services.spending.account(caller, session).await?;
        let api = Api::of(provider, profile.driver);
        let ask = async |model: &str| {
            account.refresh().await?;
            let charge = account.admit(provider, model)?;
            let count = move |metered| drop(charge.count(metered));
            self.services.providers.complete(&ModelCall { provider, api, model, system, messages }, count).await
        };

        let (small, main) = self.models_of(choice, provider).await;
        let (first, second) = if size == ModelSize::Small { (small, main) } else { (main, small) };
        match ask(&first).await {
            Err(failure)
                if first != second
                    && matches!(failure.code, Code::ModelNotFound | Code::ModelNotPriced | Code::ProviderRefused) =>
            {
                ask(&second).await
            }
            answer => answer,
        }
    }

    /// How many tokens a call of the main model with this text would have.
    pub(super) async fn count_tokens(
        &self,
        choice: &Choice,
        system: &str,
        messages: &[Message],
    ) -> Result<u64, Failure> {
        let Some(provider) = choice.profile.provider.as_deref() else { return Ok(0) };
        provider.check_key()?;
        let (api, model) = (Api::of(provider, choice.profile.driver), self.models_of(choice, provider).await.1);
        self.services.providers.count_tokens(&ModelCall { provider, api, model: &model, system, messages }).await
    }

    /// The provider's names for the small model and the main one.
    async fn models_of(&self, choice: &Choice, provider: &Provider) -> (String, String) {
        let named = choice.model.as_deref().or(choice.profile.model.as_deref());
        self.services.providers.models(provider, named).await
    }
}
