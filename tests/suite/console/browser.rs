//! A headless Chromium, driven over WebDriver.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::{Process, wait_for};

pub const ENTER: &str = "\u{e007}";
pub const TAB: &str = "\u{e004}";
pub const SHIFT: &str = "\u{e008}";
pub const ESCAPE: &str = "\u{e00c}";
pub const HOME: &str = "\u{e011}";
pub const END: &str = "\u{e010}";

pub struct Browser {
    session: String,
    _driver: Process,
    _profile: tempfile::TempDir,
}

fn send(method: &str, url: &str, body: &Value) -> Result<Value, String> {
    let agent: ureq::Agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
    let request = ureq::http::Request::builder().method(method).uri(url).header("Content-Type", "application/json");
    let mut reply = agent
        .run(request.body(if body.is_null() { String::new() } else { body.to_string() }).unwrap())
        .map_err(|why| why.to_string())?;
    let value = reply.body_mut().read_json::<Value>().unwrap()["value"].take();
    if reply.status().is_success() { Ok(value) } else { Err(value["message"].to_string()) }
}

impl Browser {
    pub fn start() -> Self {
        let profile = tempfile::tempdir().unwrap();
        let started = Command::new("chromedriver")
            .arg("--port=0")
            .env("HOME", profile.path())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn();
        let mut driver = Process(started.expect("chromedriver is missing; `make test` installs it"));
        let mut said = BufReader::new(driver.0.stdout.take().unwrap()).lines().map_while(Result::ok);
        let port = said
            .find_map(|line| Some(line.split_once("successfully on port ")?.1.trim_end_matches('.').to_owned()))
            .unwrap();
        std::thread::spawn(move || said.count());
        // It can reach nothing but the server under test.
        let flags = "--headless --no-sandbox --disable-gpu --disable-dev-shm-usage --no-proxy-server --hide-scrollbars \
                     --disable-background-networking --disable-component-update --window-size=1360,1000";
        let own = [
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".into(),
            format!("--user-data-dir={}", profile.path().join("profile").display()),
        ];
        let args: Vec<String> = flags.split_whitespace().map(str::to_owned).chain(own).collect();
        let wanted = json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": args}, "goog:loggingPrefs": {"browser": "SEVERE"}}}});
        let url = format!("http://127.0.0.1:{port}/session");
        let session = format!("{url}/{}", send("POST", &url, &wanted).unwrap()["sessionId"].as_str().unwrap());
        Self { session, _driver: driver, _profile: profile }
    }

    #[track_caller]
    fn post(&self, path: &str, body: &Value) -> Value {
        send("POST", &format!("{}{path}", self.session), body).unwrap()
    }

    pub fn open(&self, url: &str) {
        self.post("/url", &json!({"url": url}));
    }

    pub fn resize(&self, width: u32) {
        self.post("/window/rect", &json!({"width": width, "height": 1000}));
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.post("/execute/sync", &json!({"script": format!("return {expression}"), "args": []}))
    }

    /// Waits until the view has loaded and the page has all of these words.
    #[track_caller]
    pub fn sees(&self, words: &[&str]) {
        let mut text = String::new();
        let seen = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            wait_for("the page", || {
                let shown =
                    self.evaluate("document.querySelector('main[aria-busy=false]') ? document.body.innerText : ''");
                text = shown.as_str().unwrap().to_owned();
                words.iter().all(|word| text.contains(word)).then_some(())
            });
        }));
        assert!(seen.is_ok(), "{words:?} are not all in:\n{text}\n{:?}", self.errors());
    }

    /// Clicks the first button, link or label with this text, in the dialog if one is open. Waits for it to be there.
    #[track_caller]
    pub fn click(&self, text: &str) {
        wait_for(&format!("something to click that says {text}"), || {
            let within =
                if self.evaluate("document.querySelector('dialog[open]') !== null") == true { "//dialog" } else { "" };
            let path = format!(
                "{within}//*[(self::button or self::a or self::label) and starts-with(normalize-space(), '{text}')]"
            );
            let element = format!("{}/element", self.session);
            let found = send("POST", &element, &json!({"using": "xpath", "value": path})).ok()?;
            let id = found.as_object()?.values().next()?.as_str()?;
            send("POST", &format!("{element}/{id}/click"), &json!({})).ok()
        });
    }

    /// Types the keys. `SHIFT` is held until the end.
    pub fn press(&self, keys: &str) {
        let stroke = |key: char| {
            let up = (key.to_string() != SHIFT).then(|| json!({"type": "keyUp", "value": key}));
            std::iter::once(json!({"type": "keyDown", "value": key})).chain(up)
        };
        let strokes: Vec<_> = keys.chars().flat_map(stroke).chain([json!({"type": "keyUp", "value": SHIFT})]).collect();
        self.post("/actions", &json!({"actions": [{"type": "key", "id": "keys", "actions": strokes}]}));
    }

    /// Types into the control that has this id.
    #[track_caller]
    pub fn fill(&self, id: &str, keys: &str) {
        self.evaluate(&format!("document.getElementById({}).focus()", json!(id)));
        self.press(keys);
    }

    /// Presses Tab until the focus is on something that has this id, value or text.
    #[track_caller]
    pub fn tab_to(&self, name: &str) {
        let is_there =
            format!("(e => [e.id, e.value, e.textContent].includes({}))(document.activeElement)", json!(name));
        let reached = (0..80).any(|_| {
            self.press(TAB);
            self.evaluate(&is_there) == true
        });
        assert!(reached, "the keyboard cannot reach {name}");
    }

    pub fn drag(&self, from: [i64; 2], to: [i64; 2]) {
        let moved = |[x, y]: [i64; 2]| json!({"type": "pointerMove", "x": x, "y": y, "duration": 50});
        let steps = [
            moved(from),
            json!({"type": "pointerDown", "button": 0}),
            moved(to),
            json!({"type": "pointerUp", "button": 0}),
        ];
        self.post("/actions", &json!({"actions": [{"type": "pointer", "id": "mouse", "actions": steps}]}));
    }

    /// Exceptions, failed loads and breaches of the page's policy, since the last call.
    pub fn errors(&self) -> Vec<String> {
        self.post("/se/log", &json!({"type": "browser"}))
            .as_array()
            .unwrap()
            .iter()
            .map(|entry| entry["message"].to_string())
            .collect()
    }

    /// Saves the window as a picture, if `SCREENSHOTS` names a directory.
    pub fn screenshot(&self, name: &str) {
        let Some(dir) = std::env::var_os("SCREENSHOTS") else { return };
        let picture = send("GET", &format!("{}/screenshot", self.session), &Value::Null).unwrap();
        let bytes = base64::Engine::decode(&base64::prelude::BASE64_STANDARD, picture.as_str().unwrap()).unwrap();
        std::fs::write(std::path::Path::new(&dir).join(name).with_extension("png"), bytes).unwrap();
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        _ = send("DELETE", &self.session, &Value::Null);
    }
}
