//! The event log: one JSON object a line, in two files of bounded size.

use super::{Result, Store, files};
use crate::model::Event;
use fs2::FileExt;
use std::os::unix::fs::MetadataExt;

const CURRENT: &str = "events.jsonl";
const PREVIOUS: &str = "events.1.jsonl";
const MAX_FILE: u64 = 4 << 20;

impl Store {
    /// A log that cannot be written never fails an operation.
    pub fn log(&self, event: &Event) {
        let path = self.root.join(CURRENT);
        let Ok(line) = serde_json::to_string(event) else { return };
        let Ok(file) = files::append(&path, format!("{line}\n").as_bytes()) else { return };
        let Ok(written) = file.metadata() else { return };
        // The lock and the comparison keep a second writer from rotating the fresh file too.
        if written.len() > MAX_FILE
            && file.try_lock_exclusive().is_ok()
            && std::fs::metadata(&path).is_ok_and(|current| current.ino() == written.ino())
        {
            drop(std::fs::rename(&path, self.root.join(PREVIOUS)));
        }
    }

    /// Oldest first, without torn lines.
    pub fn events(&self) -> Result<Vec<Event>> {
        let mut events = Vec::new();
        for name in [PREVIOUS, CURRENT] {
            let bytes = files::read(&self.root.join(name))?.unwrap_or_default();
            let text = String::from_utf8_lossy(&bytes);
            // A write that was cut short has no line end, so the next event shares its line.
            let whole = text.lines().filter_map(|line| line.get(line.rfind("{\"time\":")?..));
            events.extend(whole.filter_map(|line| serde_json::from_str::<Event>(line).ok()));
        }
        Ok(events)
    }
}
