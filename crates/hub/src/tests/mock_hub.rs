//! A Hub on the loopback address. Like the real one, it redirects weights to storage and other files to a cache.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use ring::digest::{SHA256, digest};
use serde_json::json;

/// What the Hub holds, how it misbehaves, and what it was asked.
#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    pub required_token: Option<String>,
    /// Answers every request with this status.
    pub failure: Option<u16>,
    /// Hangs up halfway through the next weights file.
    pub cut_once: bool,
    pub ignore_ranges: bool,
    pub corrupt_weights: bool,
    /// The size that it claims for every weights file.
    pub claimed_size: Option<u64>,
    pub weight_bytes_sent: usize,
    /// Each request as `METHOD PATH`, with ` from OFFSET` for a range.
    pub requests: Vec<String>,
}

pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    /// Serves `files` as every revision of `owner/model`.
    pub fn start(commit: &str, files: &[(&str, &str)]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let files = files.iter().map(|(name, text)| (name.to_string(), text.as_bytes().to_vec())).collect();
        let state = Arc::new(Mutex::new(State { commit: commit.into(), files, ..State::default() }));
        let served = state.clone();
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| serve(stream, &served)));
        Self { endpoint, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |prefix: &str| head.iter().find_map(|line| line.strip_prefix(prefix));
    let [method, path, _] = head[0].split(' ').collect::<Vec<_>>()[..] else { panic!("bad request: {head:?}") };
    let range = header("range: bytes=").and_then(|range| range.split_once('-'));
    let (from, last) = range.map(|(from, last)| (from.parse().unwrap(), last.parse::<usize>().ok())).unzip();

    let mut state = state.lock().unwrap();
    state.requests.push(format!("{method} {path}{}", from.map(|from| format!(" from {from}")).unwrap_or_default()));
    let (status, headers, mut body) = answer(&state, path, from, header("authorization: Bearer "));
    if let (206, Some(last)) = (status, last.flatten()) {
        body.truncate(last + 1 - from.unwrap());
    }
    let sent = match method {
        "HEAD" => 0,
        _ if path.starts_with("/storage/") && std::mem::take(&mut state.cut_once) => body.len() / 2,
        _ => body.len(),
    };
    state.weight_bytes_sent += if path.starts_with("/storage/") { sent } else { 0 };
    let head =
        format!("HTTP/1.1 {status} Mock\r\n{headers}content-length: {}\r\nconnection: close\r\n\r\n", body.len());
    // A client that has failed on another file may be gone already.
    let _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
}

fn answer(state: &State, path: &str, from: Option<usize>, token: Option<&str>) -> (u16, String, Vec<u8>) {
    let refusal = |status| (status, String::new(), Vec::new());
    if let Some(status) = state.failure {
        return refusal(status);
    }
    if state.required_token.as_deref().is_some_and(|required| token != Some(required)) {
        return refusal(401);
    }
    if path.starts_with("/api/models/owner/model/revision/") {
        let siblings: Vec<_> = state.files.keys().map(|name| json!({"rfilename": name})).collect();
        return (200, String::new(), json!({"sha": state.commit, "siblings": siblings}).to_string().into());
    }
    let (place, name) = path.rsplit_once('/').unwrap();
    let Some(contents) = state.files.get(name) else { return refusal(404) };
    let sha256: String = digest(&SHA256, contents).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    match (place, from.filter(|_| !state.ignore_ranges)) {
        ("/small", _) => (200, format!("etag: W/\"{}\"\r\n", &sha256[..40]), contents.clone()),
        ("/storage", _) if state.corrupt_weights => (200, String::new(), vec![0; contents.len()]),
        ("/storage", None) => (200, "etag: \"not-the-checksum\"\r\n".into(), contents.clone()),
        ("/storage", Some(from)) => (206, String::new(), contents[from..].into()),
        _ if place != format!("/owner/model/resolve/{}", state.commit) => refusal(404),
        _ if name.ends_with(".safetensors") => {
            let size = state.claimed_size.unwrap_or(contents.len() as u64);
            let linked = format!("x-linked-etag: \"{sha256}\"\r\nx-linked-size: {size}\r\n");
            (302, format!("location: /storage/{name}\r\n{linked}"), Vec::new())
        }
        _ => (307, format!("location: /small/{name}\r\n"), Vec::new()),
    }
}
