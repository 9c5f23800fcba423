//! `PARSER` names the one to fuzz; `scripts/fuzz` runs each.
#![no_main]

static PARSER: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| std::env::var("PARSER").unwrap_or_default());

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    walback::fuzz::run(&PARSER, data);
});
