//! Following the event log as other processes write it.

use super::{CURRENT, parse_line};
use crate::model::Event;
use crate::store::Store;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// A reader of new events. It only feeds counters, so it treats an unreadable log as having none.
#[derive(Debug)]
pub struct Tail {
    path: PathBuf,
    file: Option<BufReader<File>>,
    /// The start of a line whose end is not written yet.
    line: Vec<u8>,
}

impl Store {
    /// Starts at the log's present end.
    pub fn tail(&self) -> Tail {
        let path = self.root.join(CURRENT);
        let file = File::open(&path).and_then(|mut file| file.seek(SeekFrom::End(0)).map(|_| file));
        Tail { path, file: file.ok().map(BufReader::new), line: Vec::new() }
    }
}

impl Tail {
    /// Hands on the events since the last call, across one rotation.
    pub fn read(&mut self, mut each: impl FnMut(Event)) {
        let current = fs::metadata(&self.path).map(|found| found.ino()).ok();
        self.drain(&mut each);
        if self.file.as_ref().and_then(|file| Some(file.get_ref().metadata().ok()?.ino())) != current {
            self.file = File::open(&self.path).ok().map(BufReader::new);
            self.drain(&mut each);
        }
    }

    fn drain(&mut self, each: &mut impl FnMut(Event)) {
        let Some(file) = &mut self.file else { return };
        while file.read_until(b'\n', &mut self.line).is_ok() && self.line.ends_with(b"\n") {
            parse_line(&String::from_utf8_lossy(&std::mem::take(&mut self.line))).map(&mut *each);
        }
    }
}
