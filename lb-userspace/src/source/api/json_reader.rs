//! Steps through a large JSON text, and holds only a part of it at a time.
//!
//! serde_json can read from a stream too, but five times slower than from a slice.

use std::io::Read;

use serde::de::Error as _;
use serde_json::value::RawValue;
use serde_json::{Deserializer, Error, Result};

/// How many bytes are read at a time, unless one value is longer.
const CHUNK: usize = 256 << 10;

pub(super) struct JsonReader<R> {
    source: R,
    buffer: Vec<u8>,
    /// How much of the buffer has been parsed.
    position: usize,
}

impl<R: Read> JsonReader<R> {
    pub fn new(source: R) -> Self {
        Self { source, buffer: Vec::new(), position: 0 }
    }

    /// Reads an object. `read_value` gets each key, and has to read that key's value.
    pub fn object(&mut self, mut read_value: impl FnMut(&mut Self, &str) -> Result<()>) -> Result<()> {
        self.sequence(b'{', b'}', |json| {
            let key: String = json.value(|text| serde_json::from_str(text.get()))?;
            json.expect(b':')?;
            read_value(json, &key)
        })
    }

    /// Reads an array, and passes on the text of each element. `null` counts as an empty array.
    pub fn array(&mut self, mut take: impl FnMut(&RawValue) -> Result<()>) -> Result<()> {
        if self.peek()? == Some(b'n') {
            return self.value(|_| Ok(()));
        }
        self.sequence(b'[', b']', |json| json.value(&mut take))
    }

    /// Passes the text of the next value to `parse`. The value must lie within an object or an array.
    pub fn value<T>(&mut self, parse: impl FnOnce(&RawValue) -> Result<T>) -> Result<T> {
        loop {
            let unread = &self.buffer[self.position..];
            let mut values = Deserializer::from_slice(unread).into_iter::<&RawValue>();
            let error = match values.next() {
                // A number that ends with the buffer may have more digits.
                Some(Ok(text)) if values.byte_offset() < unread.len() => {
                    self.position += values.byte_offset();
                    return parse(text);
                }
                Some(Err(error)) => error,
                _ => Error::custom("unexpected end of the JSON text"),
            };
            if !self.read_more()? {
                return Err(error);
            }
        }
    }

    /// Checks that nothing follows.
    pub fn end(mut self) -> Result<()> {
        self.peek()?.map_or(Ok(()), |_| Err(Error::custom("unexpected text after the end of the JSON value")))
    }

    fn sequence(&mut self, open: u8, close: u8, mut read: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.expect(open)?;
        let mut is_first = true;
        while self.peek()? != Some(close) {
            if !is_first {
                self.expect(b',')?;
            }
            is_first = false;
            read(self)?;
        }
        self.expect(close)
    }

    fn expect(&mut self, punctuation: u8) -> Result<()> {
        if self.peek()? != Some(punctuation) {
            return Err(Error::custom(format!("expected `{}`", char::from(punctuation))));
        }
        self.position += 1;
        Ok(())
    }

    /// Skips white space, and returns the byte after it.
    fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            match self.buffer.get(self.position).copied() {
                Some(byte) if byte.is_ascii_whitespace() => self.position += 1,
                None if self.read_more()? => {}
                next => return Ok(next),
            }
        }
    }

    /// Replaces what has been parsed with more of the source. Says whether there was any.
    fn read_more(&mut self) -> Result<bool> {
        self.buffer.drain(..self.position);
        self.position = 0;
        let wanted = CHUNK.max(self.buffer.len()) as u64;
        let count = self.source.by_ref().take(wanted).read_to_end(&mut self.buffer).map_err(Error::io)?;
        Ok(count > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The elements of all the arrays in an object.
    fn elements(text: &str) -> Result<Vec<String>> {
        let (mut json, mut found) = (JsonReader::new(text.as_bytes()), Vec::new());
        json.object(|json, _| {
            json.array(|element| {
                found.push(element.get().to_owned());
                Ok(())
            })
        })?;
        json.end().map(|()| found)
    }

    const TEXT: &str = r#"{"a": [-12.5e3, "é\"]", {"b": [true]} ], "c" : null, "d": []}"#;

    #[test]
    fn a_chunk_may_end_anywhere() {
        for length in 0..=TEXT.len() {
            let padded = " ".repeat(CHUNK - length) + TEXT;
            assert_eq!(elements(&padded).unwrap(), ["-12.5e3", r#""é\"]""#, r#"{"b": [true]}"#]);
        }
    }

    #[test]
    fn a_value_may_be_longer_than_a_chunk() {
        let long = format!("{:?}", "x".repeat(3 * CHUNK));
        assert!(elements(&format!(r#"{{"a": [{long}, 1]}}"#)).unwrap() == [&long, "1"]);
    }

    #[test]
    fn text_that_is_cut_short_or_malformed_is_an_error() {
        let cut_short = TEXT.char_indices().map(|(end, _)| &TEXT[..end]);
        for text in cut_short.chain([r#"{"a": [1,]}"#, r#"{"a": [1 2]}"#, r#"{"a": 1}"#, "{} {}", "[]"]) {
            assert!(elements(text).is_err(), "{text}");
        }
    }
}
