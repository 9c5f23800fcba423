//! Resolves a connection string as libpq does: the string, then its service, then `PG*` variables, then defaults.
//!
//! No error from here quotes a value of the string, since any part of a mistyped one may be the password.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use super::files;
use super::security::Security;
use crate::error::Result;
use crate::model::connection_string::{bad, pairs};

/// The settings that take effect, each with its variable.
pub(super) const KNOWN: [(&str, &str); 17] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("service", "PGSERVICE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("sslcrl", "PGSSLCRL"),
];

/// More of them, which not every libpq knows. A program of ours that uses one gets them as variables.
pub(super) const NEWER: [(&str, &str); 11] = [
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
    ("gssencmode", "PGGSSENCMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("sslsni", "PGSSLSNI"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("min_protocol_version", "PGMINPROTOCOLVERSION"),
    ("max_protocol_version", "PGMAXPROTOCOLVERSION"),
];

/// Settings that we decide ourselves or have no use for, and whose loss weakens nothing. Any other is an error rather
/// than ignored.
const OVERRIDDEN: [&str; 19] = [
    "client_encoding",
    "fallback_application_name",
    "gssdelegation",
    "gsslib",
    "keepalives",
    "keepalives_count",
    "keepalives_idle",
    "keepalives_interval",
    "krbsrvname",
    "load_balance_hosts",
    "oauth_client_id",
    "oauth_client_secret",
    "oauth_issuer",
    "oauth_scope",
    "replication",
    "sslcompression",
    "sslkeylogfile",
    "target_session_attrs",
    "tcp_user_timeout",
];

#[derive(Clone)]
pub struct Endpoint {
    /// A host name, or the directory of a unix socket.
    pub host: String,
    /// Where to connect instead of resolving `host`.
    pub address: Option<String>,
    pub port: u16,
    pub password: Option<String>,
}

impl Endpoint {
    pub fn is_socket(&self) -> bool {
        self.address.is_none() && self.host.starts_with('/')
    }
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{} port {}", self.host, self.port)
    }
}

/// Deliberately not `Debug`: it holds passwords.
#[derive(Clone)]
pub struct Settings {
    pub endpoints: Vec<Endpoint>,
    pub database: String,
    pub user: String,
    pub options: Option<String>,
    pub application: String,
    pub timeout: Duration,
    pub security: Security,
    /// Those of [`NEWER`] that are given, by their variables.
    pub newer: Vec<(&'static str, String)>,
}

impl Settings {
    /// For people, without the user and the password.
    pub fn place(&self) -> String {
        format!("{}:{}/{}", self.endpoints[0].host, self.endpoints[0].port, self.database)
    }

    pub fn resolve(text: &str) -> Result<Self> {
        Self::resolve_with(text, &|name| std::env::var(name).ok())
    }

    pub fn resolve_with(text: &str, env: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let home = PathBuf::from(env("HOME").unwrap_or_default());
        let given = gather(text, env, &home)?;
        let get = |key: &str| given.get(key).map(String::as_str);
        let login = || nix::unistd::User::from_uid(nix::unistd::geteuid()).ok().flatten().map(|user| user.name);
        let user = get("user").map(str::to_owned).or_else(login).ok_or_else(|| bad("it names no user"))?;
        let database = get("dbname").unwrap_or(&user).to_owned();

        let mut endpoints = endpoints(get("host"), get("hostaddr"), get("port"))?;
        for endpoint in &mut endpoints {
            endpoint.password = get("password").map(str::to_owned).or_else(|| {
                let passfile = get("passfile").map_or_else(|| home.join(".pgpass"), PathBuf::from);
                let port = endpoint.port.to_string();
                let lookup = |host: &str| files::password(&passfile, [host, &port, &database, &user]);
                lookup(&endpoint.host).or_else(|| endpoint.is_socket().then(|| lookup("localhost")).flatten())
            });
        }
        let timeout = match get("connect_timeout").map(str::parse::<u32>) {
            None | Some(Ok(0)) => 10,
            Some(seconds) => seconds.map_err(|_| bad("connect_timeout must be a number of seconds"))?,
        };
        Ok(Self {
            endpoints,
            options: get("options").map(str::to_owned),
            application: get("application_name").unwrap_or("walback").to_owned(),
            timeout: Duration::from_secs(timeout.into()),
            security: Security::resolve(&get, &home)?,
            newer: NEWER.iter().filter_map(|(key, variable)| Some((*variable, get(key)?.to_owned()))).collect(),
            database,
            user,
        })
    }
}

fn gather(
    text: &str,
    env: &dyn Fn(&str) -> Option<String>,
    home: &std::path::Path,
) -> Result<BTreeMap<String, String>> {
    let mut given: BTreeMap<_, _> =
        pairs(text)?.into_iter().filter(|(_, value)| !value.is_empty()).map(modern).collect();
    if let Some(name) = given.get("service").cloned().or_else(|| env("PGSERVICE")) {
        let personal = env("PGSERVICEFILE").map_or_else(|| home.join(".pg_service.conf"), PathBuf::from);
        let shared = env("PGSYSCONFDIR").map(|dir| PathBuf::from(dir).join("pg_service.conf"));
        let section = [Some(personal), shared].into_iter().flatten().find_map(|file| files::service(&file, &name));
        for (key, value) in
            section.ok_or_else(|| bad("its service is not in the service file"))?.into_iter().map(modern)
        {
            given.entry(key).or_insert(value);
        }
    }
    for key in given.keys() {
        let is_known = key == "sslpassword" || KNOWN.iter().chain(&NEWER).any(|(known, _)| known == key);
        if !is_known && !OVERRIDDEN.contains(&key.as_str()) {
            let plain = key.bytes().all(|b| b.is_ascii_lowercase() || b == b'_');
            return Err(bad(format!("the setting {} is not supported", if plain { key } else { "before an \"=\"" })));
        }
    }
    for (key, variable) in KNOWN.into_iter().chain(NEWER) {
        if let Some(value) = env(variable).filter(|value| !value.is_empty()) {
            given.entry(key.to_owned()).or_insert(value);
        }
    }
    if env("PGREQUIRESSL").is_some_and(|value| value.starts_with('1')) {
        given.entry("sslmode".into()).or_insert("require".into());
    }
    Ok(given)
}

/// The older ways to write `sslmode`.
fn modern((key, value): (String, String)) -> (String, String) {
    match key.as_str() {
        "requiressl" => ("sslmode".into(), if value.starts_with('1') { "require" } else { "prefer" }.into()),
        "ssl" if value == "true" => ("sslmode".into(), "require".into()),
        _ => (key, value),
    }
}

fn endpoints(hosts: Option<&str>, addresses: Option<&str>, ports: Option<&str>) -> Result<Vec<Endpoint>> {
    let hosts: Vec<_> = hosts.or(addresses).unwrap_or("").split(',').collect();
    let addresses: Vec<_> = addresses.into_iter().flat_map(|list| list.split(',')).collect();
    let ports: Vec<_> = ports.unwrap_or("").split(',').collect();
    if ![1, hosts.len()].contains(&ports.len()) || ![0, hosts.len()].contains(&addresses.len()) {
        return Err(bad("the lists of hosts, addresses and ports differ in length"));
    }
    let endpoint = |(i, host): (usize, &&str)| {
        let port = match *ports.get(i).unwrap_or(&ports[0]) {
            "" => 5432,
            port => port.parse().map_err(|_| bad("the port is not a number from 0 to 65535"))?,
        };
        let has_socket = |dir: &&str| std::path::Path::new(&format!("{dir}/.s.PGSQL.{port}")).exists();
        let host = match *host {
            "" => ["/var/run/postgresql", "/tmp"].into_iter().find(has_socket).unwrap_or("localhost"),
            host => host,
        };
        let address = addresses.get(i).filter(|address| !address.is_empty()).map(|address| (*address).to_owned());
        Ok(Endpoint { host: host.to_owned(), address, port, password: None })
    };
    hosts.iter().enumerate().map(endpoint).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::connection_string::without_password;

    fn resolve(text: &str) -> Result<Settings> {
        Settings::resolve_with(text, &|name| (name == "PGUSER").then(|| "from_env".to_owned()))
    }

    #[test]
    fn urls_and_keywords_agree() {
        for text in [
            "postgresql://al:p%2F@ss@a:6000,[::1]/my%20db?sslmode=verify-full",
            "host=a,::1 port=6000,5432 user=al password=p/@ss dbname='my db' sslmode = verify-full",
        ] {
            let settings = resolve(text).ok().unwrap();
            let places: Vec<_> = settings.endpoints.iter().map(|e| (e.host.as_str(), e.port)).collect();
            assert_eq!(places, [("a", 6000), ("::1", 5432)]);
            assert_eq!((settings.user.as_str(), settings.database.as_str()), ("al", "my db"));
            assert_eq!(settings.endpoints[0].password.as_deref(), Some("p/@ss"));
            assert_eq!(settings.security.ssl_mode, super::super::security::SslMode::VerifyFull);
        }
    }

    #[test]
    fn variables_fill_only_what_is_missing() {
        assert_eq!(resolve("postgres:///shop?host=/tmp").ok().unwrap().user, "from_env");
        assert_eq!(resolve("user=given").ok().unwrap().user, "given");
    }

    #[test]
    fn errors_never_quote_the_password() {
        for text in ["postgres://u:s3cret/x@h/db", "mysql://u:s3cret@h", "password=a s3cret", "u:s3cret@h/db?a=b"] {
            assert!(!resolve(text).err().unwrap().to_string().contains("s3cret"), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn rubbish_is_a_usage_error_or_names_a_server(text in r"(postgres://)?(host|port|hostaddr|user|[=:@/?&,'%\\\[\] 0-9a-cé]){0,20}") {
            match resolve(&text) {
                Ok(settings) => prop_assert!(!settings.endpoints.is_empty()),
                Err(error) => prop_assert_eq!(error.kind, crate::error::Kind::Usage),
            }
        }

        #[test]
        fn any_password_survives_a_url(password in ".+") {
            let encoded = percent_encoding::utf8_percent_encode(&password, percent_encoding::NON_ALPHANUMERIC);
            let settings = resolve(&format!("postgres://u:{encoded}@h/d")).ok().unwrap();
            prop_assert_eq!(settings.endpoints[0].password.as_ref(), Some(&password));
            let bare = without_password(&format!("postgres://u@h/d?password={encoded}")).ok().flatten().unwrap();
            prop_assert_eq!(bare, "user=u host=h dbname=d password=''");
        }
    }
}
