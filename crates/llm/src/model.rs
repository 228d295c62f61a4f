use qwen_platform::http::Http;

use crate::{Error, Event, ModelConfig, Reply, Request};

/// A model, and what has been learnt about its server. Clones share that.
#[derive(Clone)]
pub struct Model(ModelConfig);

impl Model {
    pub fn new(config: ModelConfig, _http: Http) -> Self {
        Self(config)
    }

    pub fn config(&self) -> &ModelConfig {
        &self.0
    }

    /// The window in tokens: the setting, else what the server has said, else a guess from the model's name.
    pub fn context_window(&self) -> u64 {
        self.0.generation.context_window_size.unwrap_or(131_072)
    }

    /// Streams one reply, and waits for `on_event` each time. Dropping the future cancels the request.
    pub async fn complete<F: Future<Output = ()> + Send>(
        &self,
        _request: Request<'_>,
        _on_event: impl FnMut(Event) -> F + Send,
    ) -> Result<Reply, Error> {
        Err(Error::Config("no model API is implemented yet".into()))
    }
}
