//! Turns a file into text, whichever way an editor or a shell encoded it.

use std::io::Read;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

/// Reads a regular file of at most `limit` bytes.
pub(super) fn read(path: &Path, limit: u64) -> Result<String> {
    // Opening a FIFO would block, so look first.
    let metadata = std::fs::metadata(path)?;
    ensure!(metadata.is_file(), "not a regular file");
    let too_large = || anyhow!("larger than the limit of {} MiB", limit >> 20);
    if metadata.len() > limit {
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(too_large());
    }
    decode(&bytes)
}

/// Accepts UTF-8, and the UTF-16 that a redirection in Windows PowerShell writes.
fn decode(bytes: &[u8]) -> Result<String> {
    let mut utf8 = Vec::with_capacity(bytes.len());
    DecodeReaderBytesBuilder::new().utf8_passthru(true).build(bytes).read_to_end(&mut utf8)?;
    let text = String::from_utf8(utf8).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = 1 + valid.iter().filter(|&&byte| byte == b'\n').count();
        anyhow!("line {line} is not UTF-8: save the file as UTF-8")
    })?;
    ensure!(!text.contains('\0'), "contains NUL bytes: save the file as UTF-8 text");
    // Files that were joined with `cat` have a byte-order mark at the start of each part.
    if text.contains('\u{feff}') {
        return Ok(text.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n"));
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn byte_order_marks_choose_the_encoding_and_vanish() {
        let marked = "\u{feff}a: é\n";
        let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [marked.into(), little, big] {
            assert_eq!(decode(&bytes).unwrap(), "a: é\n");
        }
        assert_eq!(decode(marked.repeat(2).as_bytes()).unwrap(), "a: é\na: é\n");
    }

    #[test]
    fn another_encoding_is_refused_with_its_line() {
        assert!(decode(b"a: 1\nb: \xe9\n").unwrap_err().to_string().starts_with("line 2 "));
    }

    #[test]
    fn an_oversized_file_is_refused_unread() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(1 << 36).unwrap();
        assert_eq!(read(file.path(), 1 << 20).unwrap_err().to_string(), "larger than the limit of 1 MiB");
    }
}
