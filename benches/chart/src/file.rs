//! Saves a file atomically: a reader, or a crash, finds either the whole old file or the whole new
//! file.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};

use tempfile::NamedTempFile;

/// Fails now if [`save`] could not write to `path` later, and leaves nothing behind.
pub fn check(path: &Path) -> io::Result<()> {
    temporary_file_beside(path).map(drop)
}

/// Writes `bytes` to `path`, following a symbolic link.
pub fn save(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let (mut temporary, target) = temporary_file_beside(path)?;
    temporary.write_all(bytes)?;
    temporary.as_file().sync_all()?;
    temporary.persist(target).map(drop).map_err(|failed| failed.error)
}

/// Creates a temporary file in the target's directory. Returns the temporary file and the target's
/// resolved path.
fn temporary_file_beside(path: &Path) -> io::Result<(NamedTempFile, PathBuf)> {
    let is_directory = path.as_os_str().as_encoded_bytes().ends_with(b"/");
    let target = match fs::metadata(path) {
        Ok(found) if found.is_file() => fs::canonicalize(path)?,
        Ok(_) => return Err(io::Error::other("it is not a regular file")),
        Err(error) if error.kind() == io::ErrorKind::NotFound && !is_directory => {
            path::absolute(path)?
        }
        Err(error) => return Err(error),
    };
    let directory = target.parent().ok_or(io::ErrorKind::IsADirectory)?;
    let mut temporary = tempfile::Builder::new();
    // Keep only the error's kind. The full error names the temporary file, which means nothing to
    // the user.
    let temporary = temporary.permissions(Permissions::from_mode(0o666)).tempfile_in(directory);
    Ok((temporary.map_err(|error| error.kind())?, target))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_of_the_old_file_keeps_it_whole_and_links_stay() {
        let directory = tempfile::tempdir().unwrap();
        let [real, link] = ["real", "link"].map(|name| directory.path().join(name));
        save(&real, b"old").unwrap();
        std::os::unix::fs::symlink(&real, &link).unwrap();
        let reader = fs::File::open(&real).unwrap();
        check(&link).unwrap();
        save(&link, b"new").unwrap();
        assert_eq!(io::read_to_string(reader).unwrap(), "old");
        assert_eq!(fs::read(&real).unwrap(), b"new");
        assert!(link.is_symlink());
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 2);
    }

    #[test]
    fn what_could_not_be_saved_fails_the_check() {
        let directory = tempfile::tempdir().unwrap();
        for name in ["", "missing/file", "missing/", &"long".repeat(100)] {
            assert!(check(&directory.path().join(name)).is_err(), "{name}");
        }
    }
}
