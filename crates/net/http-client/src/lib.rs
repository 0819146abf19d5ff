//! A blocking HTTP client for the servers that the operator names: an identity provider, registries
//! and a certificate authority. It honours `HTTPS_PROXY`, `NO_PROXY` and `SSL_CERT_FILE`.

#![forbid(unsafe_code)]

use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use errors::{Error, Kind};
use http::{Request, Response};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Proxy};

/// The timeout for a whole exchange whose response is held in memory.
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RESPONSE: u64 = 4 << 20;
/// How long a download may go without receiving a byte.
const READ_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_SECRET: u64 = 64 << 10;

#[derive(Clone)]
pub struct Client(Agent);

impl Client {
    /// Creates a client that trusts the system's certificate authorities, and those in the PEM file
    /// `ca`.
    pub fn new(ca: Option<&Path>) -> Result<Client, Error> {
        let mut roots = rustls_native_certs::load_native_certs().certs;
        roots.extend(ca.map(certificates).transpose()?.into_iter().flatten());
        let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::Specific(Arc::new(roots.collect())))
            .unversioned_rustls_crypto_provider(Arc::new(
                rustls::crypto::aws_lc_rs::default_provider(),
            ));
        let settings = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("ppce/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Idle connections expire early, as a request is not retried if the server has just
            // closed one.
            .max_idle_age(Duration::from_secs(1));
        Ok(Client(settings.build().new_agent()))
    }

    /// Sends a request and reads the whole response, without following redirects.
    pub fn send(&self, request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>, Error> {
        let (host, proxy) = destination(&request)?;
        let settings = self.0.configure_request(request).proxy(proxy).max_redirects(0);
        let request = settings.timeout_global(Some(TIMEOUT)).build();
        let has_no_body = request.body().is_empty() && request.method().is_safe();
        let response =
            if has_no_body { self.0.run(request.map(drop)) } else { self.0.run(request) };
        let (head, body) = response.map_err(|error| describe(&host, &error))?.into_parts();
        let body = body.into_with_config().limit(MAX_RESPONSE).read_to_vec();
        Ok(Response::from_parts(head, body.map_err(|error| describe(&host, &error))?))
    }

    /// Sends a request and streams the response. It follows redirects, but does not pass
    /// credentials on.
    pub fn download(&self, request: Request<()>) -> Result<Response<Box<dyn Read>>, Error> {
        let (host, proxy) = destination(&request)?;
        let is_https = request.uri().scheme_str() == Some("https");
        let request = (self.0.configure_request(request).proxy(proxy).https_only(is_https))
            .timeout_resolve(Some(TIMEOUT))
            .timeout_connect(Some(TIMEOUT))
            .timeout_per_read(Some(READ_TIMEOUT))
            .build();
        let response = self.0.run(request).map_err(|error| describe(&host, &error))?;
        Ok(response.map(|body| Box::new(body.into_reader()) as Box<dyn Read>))
    }
}

/// Reads all the certificates in a PEM file, which must hold at least one.
pub fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let text = read(file, MAX_RESPONSE)?;
    match CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(all) if !all.is_empty() => Ok(all),
        Ok(_) => Err(Error::invalid(format!("{} holds no certificate in PEM", file.display()))),
        Err(error) => Err(Error::invalid(format!("cannot read {}: {error}", file.display()))),
    }
}

/// Reads a file that holds only a secret, without the whitespace that an editor may add.
pub fn secret(file: &Path) -> Result<String, Error> {
    let text = read(file, MAX_SECRET)?;
    let secret = text.trim();
    if secret.is_empty() {
        Err(Error::invalid(format!("{} is empty", file.display())))
    } else if secret.contains(['\0', char::REPLACEMENT_CHARACTER]) {
        Err(Error::invalid(format!("{} is not text in UTF-8", file.display())))
    } else {
        Ok(secret.to_owned())
    }
}

/// Makes text from another server safe to include in a message, by cutting it short and removing
/// control characters.
pub fn quote(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).take(300).collect()
}

/// Reads at most `limit` bytes of a text file, in the encoding of its byte order mark or else in UTF-8.
fn read(file: &Path, limit: u64) -> Result<String, Error> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(file).and_then(|file| file.take(limit).read_to_end(&mut bytes));
    read.map_err(|error| Error::invalid(format!("cannot read {}: {error}", file.display())))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

fn destination<B>(request: &Request<B>) -> Result<(String, Option<Proxy>), Error> {
    let host = request
        .uri()
        .authority()
        .ok_or_else(|| Error::invalid("the address names no host"))?
        .to_string();
    let proxy = Proxy::try_from_env().filter(|_| !config::is_loopback(&host));
    Ok((host, proxy))
}

fn describe(host: &str, error: &ureq::Error) -> Error {
    let kind =
        if matches!(error, ureq::Error::Timeout(_)) { Kind::Timeout } else { Kind::Unavailable };
    let message = match error {
        ureq::Error::Timeout(_) => format!("{host} did not answer in time"),
        _ if error.to_string().contains("UnknownIssuer") => {
            format!(
                "the certificate of {host} is from an unknown authority; name its PEM file with `ca`"
            )
        }
        ureq::Error::Io(error) => format!("cannot reach {host}: {error}"),
        _ => format!("cannot reach {host}: {error}"),
    };
    Error::new(kind, message)
}
