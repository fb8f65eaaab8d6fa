//! PostgreSQL's text cannot hold NUL, so it is stored as U+0001 U+0001, and U+0001 as U+0001 U+0002. That keeps the order
//! of texts. JSON has neither character, and so stays as it is.

use std::borrow::Cow;

pub fn escape(text: &str) -> Cow<'_, str> {
    match memchr::memchr2(0, 1, text.as_bytes()) {
        Some(_) => text.replace('\x01', "\x01\x02").replace('\0', "\x01\x01").into(),
        None => text.into(),
    }
}

pub fn unescape(text: &str) -> Cow<'_, str> {
    match memchr::memchr(1, text.as_bytes()) {
        Some(_) => text.replace("\x01\x01", "\0").replace("\x01\x02", "\x01").into(),
        None => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn text_comes_back_the_same_and_keeps_its_order(one in "[\\x00-\\x03a]{0,8}", other in "[\\x00-\\x03a]{0,8}") {
            let escaped = escape(&one);
            assert!(!escaped.contains('\0'));
            assert_eq!(unescape(&escaped), one);
            assert_eq!(escaped.cmp(&escape(&other)), one.cmp(&other));
        }
    }
}
