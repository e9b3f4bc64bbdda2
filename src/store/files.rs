//! File operations that name their path in an error, and treat absence as a normal answer.

use super::{Error, Result};
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Milliseconds since 1970.
pub fn millis(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}

pub fn now() -> u64 {
    millis(SystemTime::now())
}

pub fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Io { action, path: path.into(), source }
}

/// Turns "not found" into `None`.
pub fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        other => other.map(Some),
    }
}

/// Runs `create`, and once more after making the folder of `path` if that is missing.
pub fn in_folder<T>(path: &Path, create: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match (create(), path.parent()) {
        (Err(error), Some(folder)) if error.kind() == ErrorKind::NotFound => {
            DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
            create()
        }
        (result, _) => result,
    }
}

/// Opens a file for root alone, creating it if need be.
pub fn create(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let options = options.create(true).mode(0o600);
    in_folder(path, || options.open(path))
}

pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    optional(fs::read(path)).map_err(failed("read", path))
}

/// A missing, empty or torn file gives `None`.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    Ok(read(path)?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
}

pub fn names(folder: &Path) -> Result<Vec<String>> {
    let list = || -> io::Result<Vec<String>> {
        let entries = optional(fs::read_dir(folder))?.into_iter().flatten();
        let mut names = entries
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect::<io::Result<Vec<String>>>()?;
        names.sort();
        Ok(names)
    };
    list().map_err(failed("list", folder))
}

pub fn modified(path: &Path) -> Result<Option<u64>> {
    let time = optional(fs::metadata(path).and_then(|metadata| metadata.modified()));
    Ok(time.map_err(failed("inspect", path))?.map(millis))
}

pub fn remove(path: &Path) -> Result<()> {
    optional(fs::remove_file(path)).map(drop).map_err(failed("remove", path))
}

pub fn append(path: &Path, bytes: &[u8]) -> Result<File> {
    let file = create(path, OpenOptions::new().append(true));
    file.and_then(|mut file| file.write_all(bytes).map(|()| file)).map_err(failed("write", path))
}

/// Replaces `path` in one step, by way of `draft`. The caller's lock keeps other writers off the draft.
pub fn replace(path: &Path, draft: &Path, bytes: &[u8], modified: Option<u64>) -> Result<()> {
    let write = || -> io::Result<()> {
        // A draft that a kill left after the exchange below may still be open in a reader.
        optional(fs::remove_file(draft))?;
        let mut file = create(draft, OpenOptions::new().write(true).truncate(true))?;
        file.write_all(bytes)?;
        if let Some(time) = modified {
            file.set_modified(UNIX_EPOCH + Duration::from_millis(time))?;
        }
        // ext4 starts writing to disk when a rename replaces a file, but not on an exchange.
        match renameat2(AT_FDCWD, draft, AT_FDCWD, path, RenameFlags::RENAME_EXCHANGE) {
            Ok(()) => fs::remove_file(draft),
            Err(_) => fs::rename(draft, path),
        }
    };
    write().inspect_err(|_| drop(fs::remove_file(draft))).map_err(failed("write", path))
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let bytes = serde_json::to_vec(value).map_err(|error| failed("encode", path)(error.into()))?;
    replace(path, &path.with_extension("tmp"), &bytes, None)
}
