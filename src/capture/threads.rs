//! Starts the threads that do a capture's work.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use super::link::Capture;
use super::{copier, keeper, stream};
use crate::background;
use crate::journal::{DataDir, Journal, Writer};
use crate::postgres::Settings;

impl Capture {
    pub fn start(
        settings: Settings,
        apply_settings: Option<Settings>,
        dir: DataDir,
        journal: Arc<Journal>,
        mut writer: Writer,
        is_synchronous: bool,
    ) -> (Arc<Self>, JoinHandle<()>) {
        writer.writes_zeros_ahead = is_synchronous;
        let capture = Arc::new(Self::new(settings, apply_settings, dir, journal, is_synchronous));
        let own = capture.clone();
        (capture, background::spawn("capture", move || stream::run(&own, writer)))
    }

    /// Starts the threads that keep protection and the table copies up to date. The rate is in bytes a second.
    pub fn look_after(self: &Arc<Self>, copy_rate: u64, renew_after: Option<Duration>) {
        *self.copy_rate.lock().expect("the copier panicked") = copy_rate;
        let for_keeper = self.clone();
        let for_copier = self.clone();
        background::spawn("the protection of new tables", move || keeper::run(&for_keeper));
        background::spawn("the copying of tables", move || copier::run(&for_copier, renew_after));
    }
}
