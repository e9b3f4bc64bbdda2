//! One bounded HTTP request to an agent.

use super::environment::{Address, Token};
use super::tls::Tls;
use super::{Error, Result, transport};
use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use std::io::{BufReader, Read};
use std::time::Duration;
use ureq::http::{Method, Request, Response};
use ureq::{Agent, Body};

const TIME_LIMIT: Duration = Duration::from_secs(5);
/// A node's list costs about 7 kB an alloc. An answer is parsed as it arrives, and never held whole.
const MAX_ANSWER: u64 = 32 << 20;
const MAX_REFUSAL: u64 = 16 << 10;
const QUOTED_CHARACTERS: usize = 200;

/// Outside text as one segment of a path, or one value of a query.
pub fn escaped(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(text, RESERVED).to_string()
}

#[derive(Clone)]
pub struct Client {
    pub product: &'static str,
    pub address: Address,
    pub tls: Tls,
    pub token: Token,
    pub token_header: &'static str,
    /// `USER` or `USER:PASSWORD`, for a reverse proxy.
    pub basic_auth: Option<String>,
}

pub struct Reply<'a> {
    client: &'a Client,
    response: Response<Body>,
    secrets: Vec<String>,
}

impl Client {
    pub fn describe(&self) -> String {
        format!("{} at {}", self.product, self.address)
    }

    /// Fails as a request would if a token or certificate file is missing or wrong.
    pub fn check_files(&self) -> Result<()> {
        self.token.read()?;
        self.agent(TIME_LIMIT).map(drop)
    }

    fn agent(&self, time_limit: Duration) -> Result<Agent> {
        let mut config = Agent::config_builder()
            .timeout_global(Some(time_limit))
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .user_agent(concat!("allocnet/", env!("CARGO_PKG_VERSION")));
        if let Address::Tcp { tls: true, .. } = self.address {
            config = config.tls_config(self.tls.load()?);
        }
        Ok(transport::agent(config.build(), &self.address))
    }

    /// No HTTP status is an error here. `path` starts with a slash, and its outside text must be [`escaped`].
    pub fn send(&self, method: Method, path: &str) -> Result<Reply<'_>> {
        self.exchange(method, path, None, Duration::ZERO)
    }

    /// As [`Self::send`], with a body, or with the time for which the agent is asked to hold its answer.
    pub fn exchange(
        &self,
        method: Method,
        path: &str,
        body: Option<String>,
        wait: Duration,
    ) -> Result<Reply<'_>> {
        let request = Request::builder().method(method);
        let mut request = match (&self.address, &self.tls.server_name) {
            (Address::Unix(_), _) => request.uri(format!("http://localhost{path}")),
            (Address::Tcp { tls: true, authority, prefix }, Some(name)) => {
                request.uri(format!("https://{name}{prefix}{path}")).header("Host", authority)
            }
            (address, _) => request.uri(format!("{address}{path}")),
        };
        let mut secrets = Vec::new();
        if let Some(token) = self.token.read()? {
            request = request.header(self.token_header, &token);
            secrets.push(token);
        }
        if let Some(login) = &self.basic_auth {
            let login =
                BASE64_STANDARD.encode(if login.contains(':') { login.clone() } else { format!("{login}:") });
            request = request.header("Authorization", format!("Basic {login}"));
            secrets.push(login);
        }
        let request = request.body(()).map_err(|error| {
            Error::Setup(format!(
                "cannot form a request to {}: {error}; check the TLS server name",
                self.describe()
            ))
        })?;
        let agent = self.agent(TIME_LIMIT + wait)?;
        let answer = match body {
            Some(body) => agent.run(request.map(|()| body)),
            None => agent.run(request),
        };
        match answer {
            Ok(response) => Ok(Reply { client: self, response, secrets }),
            Err(error) => {
                Err(Error::Unreachable { agent: self.describe(), why: quoted(&error.to_string(), &secrets) })
            }
        }
    }
}

/// The start of a server's text, without `secrets`: a proxy's error page may repeat the request's headers.
fn quoted(text: &str, secrets: &[String]) -> String {
    let text = secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret, "[secret]"));
    text.trim().chars().take(QUOTED_CHARACTERS).collect()
}

impl Reply<'_> {
    pub fn has_header(&self, name: &str) -> bool {
        self.response.headers().contains_key(name)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    /// Any status but 200 is [`Error::Refused`].
    pub fn accepted(mut self) -> Result<Self> {
        let status = self.response.status().as_u16();
        if status == 200 {
            return Ok(self);
        }
        let mut body = Vec::new();
        let read = self.response.body_mut().as_reader().take(MAX_REFUSAL).read_to_end(&mut body);
        let body = quoted(&String::from_utf8_lossy(if read.is_ok() { &body } else { &[] }), &self.secrets);
        Err(Error::Refused { agent: self.client.describe(), status, body })
    }

    pub fn json<T: DeserializeOwned>(self) -> Result<T> {
        let Self { client, response, secrets } = self.accepted()?;
        let (agent, declared) = (client.describe(), response.body().content_length());
        let mut body = response.into_body().into_reader().take(MAX_ANSWER);
        let fits = declared.is_none_or(|length| length <= MAX_ANSWER);
        match fits.then(|| serde_json::from_reader(BufReader::new(&mut body))) {
            Some(Ok(value)) => Ok(value),
            Some(Err(error)) if body.limit() > 0 => {
                let why = quoted(&error.to_string(), &secrets);
                Err(if error.is_io() {
                    Error::Unreachable { agent, why }
                } else {
                    Error::Garbled { agent, why }
                })
            }
            _ => Err(Error::Garbled {
                agent,
                why: format!("it is over the limit of {} MiB", MAX_ANSWER >> 20),
            }),
        }
    }
}
