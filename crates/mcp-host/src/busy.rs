//! Counting what is under way, and a clock that stops for it.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

#[derive(Clone, Default)]
pub struct Busy(watch::Sender<usize>);

pub struct Entered(Busy);

impl Busy {
    pub fn enter(&self) -> Entered {
        self.0.send_modify(|count| *count += 1);
        Entered(self.clone())
    }

    /// Runs `work` as a task that counts until it ends.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<T> {
        let entered = self.enter();
        tokio::spawn(async move {
            let _entered = entered;
            work.await
        })
    }

    pub async fn idle(&self) {
        self.0.subscribe().wait_for(|&count| count == 0).await.ok();
    }

    /// Ends after one unbroken `span` with nothing under way.
    pub async fn idle_for(&self, span: Duration) {
        let mut count = self.0.subscribe();
        loop {
            count.wait_for(|&count| count == 0).await.ok();
            if tokio::time::timeout(span, count.changed()).await.is_err() {
                return;
            }
        }
    }

    /// Ends after `left` has passed in all, not counting the time while something is under way.
    pub async fn countdown(&self, mut left: Duration) {
        let mut count = self.0.subscribe();
        loop {
            count.wait_for(|&count| count == 0).await.ok();
            let resumed = Instant::now();
            tokio::select! {
                biased;
                _ = count.changed() => left = left.saturating_sub(resumed.elapsed()),
                () = sleep(left) => return,
            }
        }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        self.0.0.send_modify(|count| *count -= 1);
    }
}
