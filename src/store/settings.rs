//! The optional settings file.

use super::{Error, Result, files};
use crate::cni::{MAX_CONFIG, Settings};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

pub fn settings_path() -> PathBuf {
    let moved = std::env::var_os("ALLOCNET_CONFIG").filter(|path| !path.is_empty());
    moved.map_or("/etc/allocnet/config.toml".into(), PathBuf::from)
}

/// A file that a user wrote. Reading stops one byte past the limit of a config.
pub fn read_limited(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_CONFIG as u64 + 1).read_to_end(&mut bytes));
    Ok(files::optional(read)?.map(|_| bytes))
}

pub fn load_settings() -> Result<Settings> {
    let path = settings_path();
    match read_limited(&path).map_err(files::failed("read", &path))? {
        Some(bytes) => Settings::parse(&bytes).map_err(|source| Error::Settings { path, source }),
        None => Ok(Settings::default()),
    }
}
