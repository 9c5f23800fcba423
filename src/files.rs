//! What `fs_err` lacks. It stands in for `std::fs` everywhere, so that an error names its file.

use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use fs_err::File;
use rustls::pki_types::pem::PemObject;

/// For an error that comes from another library.
pub fn naming(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |why| io::Error::new(why.kind(), format!("{}: {why}", path.display()))
}

/// A file that a person wrote: UTF-8, or what its byte order mark says. Other bytes, as in a comment, become U+FFFD.
pub fn read_text(path: &Path) -> io::Result<String> {
    Ok(encoding_rs::UTF_8.decode(&fs_err::read(path)?).0.into_owned())
}

/// The certificates, keys or revocation lists of a PEM file. It must have one at least.
pub fn read_pem<T: PemObject>(path: &Path) -> io::Result<Vec<T>> {
    let items =
        T::pem_slice_iter(read_text(path)?.as_bytes()).collect::<Result<Vec<_>, _>>().map_err(io::Error::other)?;
    if items.is_empty() { Err(io::Error::other("it has no PEM section of that kind")) } else { Ok(items) }
}

/// It has no name, so a crash leaves nothing behind. Its errors name the directory.
pub fn nameless_in(dir: impl AsRef<Path>) -> io::Result<File> {
    let dir = dir.as_ref();
    Ok(File::from_parts(tempfile::tempfile_in(dir).map_err(naming(dir))?, dir))
}

/// Makes it and its parents if need be, with mode 0700.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(naming(path))
}

/// Gives a finished file its name, for good.
pub fn persist(file: tempfile::NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().sync_all().map_err(naming(path))?;
    file.persist(path).map_err(|failed| naming(path)(failed.error))?;
    File::open(path.parent().unwrap_or(Path::new(".")))?.sync_all()
}

/// After a crash the file has its old contents or its new ones. Its mode is 0600.
pub fn write_atomically(path: &Path, contents: &[u8]) -> crate::error::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
    file.write_all(contents)?;
    Ok(persist(file, path)?)
}
