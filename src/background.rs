//! The threads that must run for as long as `serve` does.
//!
//! A panic in one ends `serve`. It is not started anew, since it may have poisoned a lock.

use std::thread::{self, JoinHandle};

use crate::error::{Code, Error};

const PREFIX: &str = "serve: ";

/// `duty` names its work for the operator, such as `capture`.
pub fn spawn(duty: &str, work: impl FnOnce() + Send + 'static) -> JoinHandle<()> {
    let thread = thread::Builder::new().name(format!("{PREFIX}{duty}"));
    thread.spawn(work).expect("the operating system refused to start a thread")
}

/// Resolves when one of them panics. It does not wait for the thread's end: unwinding can block on a scoped thread.
pub fn first_panic() -> impl Future<Output = Error> {
    let (report, mut reports) = tokio::sync::mpsc::unbounded_channel();
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        if let Some(duty) = thread::current().name().and_then(|name| name.strip_prefix(PREFIX)) {
            _ = report.send(duty.to_owned());
        }
    }));
    async move {
        let duty = reports.recv().await.unwrap_or_default();
        Error::failed(Code::Internal, format!("{duty} stopped on a fault in walback"))
            .hint("start `serve` again, and report it with the log")
    }
}
