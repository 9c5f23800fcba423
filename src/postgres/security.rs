//! The settings that say how safe a connection must be, with libpq's meanings.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use strum::{Display, EnumString, VariantArray, VariantNames};

use crate::error::Result;
use crate::model::connection_string::bad;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Display, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Copy, Debug, PartialEq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum ChannelBinding {
    Disable,
    Prefer,
    Require,
}

#[derive(Clone, Copy, PartialEq, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum CertMode {
    Disable,
    Allow,
    Require,
}

/// A kind of login, as `require_auth` names it.
#[derive(Clone, Copy, Debug, PartialEq, Display, EnumString, VariantArray, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum Method {
    None,
    Password,
    Md5,
    #[strum(serialize = "scram-sha-256")]
    Scram,
    Gss,
    Sspi,
    Oauth,
}

#[derive(Clone, Copy, PartialEq, PartialOrd, EnumString, VariantNames)]
#[strum(ascii_case_insensitive)]
pub enum TlsVersion {
    #[strum(serialize = "TLSv1")]
    V1_0,
    #[strum(serialize = "TLSv1.1")]
    V1_1,
    #[strum(serialize = "TLSv1.2")]
    V1_2,
    #[strum(serialize = "TLSv1.3")]
    V1_3,
}

/// Deliberately not `Debug`: it holds the key's password.
#[derive(Clone)]
pub struct Security {
    pub ssl_mode: SslMode,
    /// TLS begins without asking the server first.
    pub is_direct: bool,
    pub sends_name: bool,
    pub versions: std::ops::RangeInclusive<TlsVersion>,
    pub root_cert: Option<PathBuf>,
    pub revocations: Option<PathBuf>,
    pub revocation_dir: Option<PathBuf>,
    pub cert_mode: CertMode,
    pub client_cert: Option<(PathBuf, PathBuf)>,
    pub key_password: Option<String>,
    pub channel_binding: ChannelBinding,
    pub methods: Vec<Method>,
    /// The user that must own a unix socket's server.
    pub peer: Option<String>,
}

fn parse<T: FromStr + VariantNames>(key: &str, value: &str) -> Result<T> {
    value.parse().map_err(|_| bad(format!("{key} must be one of {}", T::VARIANTS.join(", "))))
}

fn methods(list: Option<&str>) -> Result<Vec<Method>> {
    let items: Vec<&str> = list.into_iter().flat_map(|list| list.split(',')).collect();
    let is_negated = items.iter().all(|item| item.starts_with('!'));
    if !is_negated && items.iter().any(|item| item.starts_with('!')) {
        return Err(bad("require_auth must have a \"!\" before all of its methods, or before none"));
    }
    let listed = items.iter().map(|item| parse("require_auth", item.trim_start_matches('!')));
    let listed = listed.collect::<Result<Vec<Method>>>()?;
    Ok(<Method as VariantArray>::VARIANTS
        .iter()
        .copied()
        .filter(|method| listed.contains(method) != is_negated)
        .collect())
}

impl Security {
    pub fn resolve<'a>(get: &dyn Fn(&str) -> Option<&'a str>, home: &Path) -> Result<Self> {
        let or = |key: &str, default: &'a str| get(key).unwrap_or(default);
        let choice = |key: &str, default: &'a str, allowed: &[&str]| match or(key, default) {
            value if allowed.contains(&value) => Ok(value),
            _ => Err(bad(format!("{key} must be one of {}", allowed.join(", ")))),
        };
        let file = |key: &str, default: &str| {
            get(key).map(PathBuf::from).or_else(|| Some(home.join(default)).filter(|path| path.exists()))
        };
        if choice("gssencmode", "prefer", &["disable", "prefer", "require"])? == "require" {
            return Err(bad("gssencmode=require cannot be met, as walback has no GSSAPI"));
        }
        let protocols = ["3.0", "3.2", "latest"];
        choice("max_protocol_version", "3.0", &protocols)?;
        if choice("min_protocol_version", "3.0", &protocols)? != "3.0" {
            return Err(bad("min_protocol_version cannot be met, as walback speaks 3.0"));
        }
        let has_system_roots = get("sslrootcert") == Some("system");
        let ssl_mode = parse("sslmode", or("sslmode", if has_system_roots { "verify-full" } else { "prefer" }))?;
        let is_direct = choice("sslnegotiation", "postgres", &["postgres", "direct"])? == "direct";
        let oldest = parse("ssl_min_protocol_version", or("ssl_min_protocol_version", "TLSv1.2"))?;
        let newest = parse("ssl_max_protocol_version", or("ssl_max_protocol_version", "TLSv1.3"))?;
        if has_system_roots && ssl_mode != SslMode::VerifyFull {
            return Err(bad("sslrootcert=system needs sslmode=verify-full"));
        } else if is_direct && ssl_mode < SslMode::Require {
            return Err(bad("sslnegotiation=direct needs sslmode=require, verify-ca or verify-full"));
        } else if newest < oldest || newest < TlsVersion::V1_2 {
            return Err(bad("ssl_max_protocol_version must be at least TLSv1.2, and ssl_min_protocol_version"));
        }
        let cert_mode = parse("sslcertmode", or("sslcertmode", "allow"))?;
        let cert = if cert_mode == CertMode::Disable { None } else { file("sslcert", ".postgresql/postgresql.crt") };
        let key = get("sslkey").map_or_else(|| home.join(".postgresql/postgresql.key"), PathBuf::from);
        let revocation_dir = get("sslcrldir").map(PathBuf::from);
        Ok(Self {
            ssl_mode,
            is_direct,
            sends_name: or("sslsni", "1").starts_with('1'),
            versions: oldest..=newest,
            root_cert: file("sslrootcert", ".postgresql/root.crt"),
            revocations: match revocation_dir {
                Some(_) => get("sslcrl").map(PathBuf::from),
                None => file("sslcrl", ".postgresql/root.crl"),
            },
            revocation_dir,
            cert_mode,
            client_cert: cert.map(|cert| (cert, key)),
            key_password: get("sslpassword").map(str::to_owned),
            channel_binding: parse("channel_binding", or("channel_binding", "prefer"))?,
            methods: methods(get("require_auth"))?,
            peer: get("requirepeer").map(str::to_owned),
        })
    }
}

#[test]
fn require_auth_is_a_list_of_methods_or_of_exceptions() {
    use Method::*;
    let cases: [(_, Option<&[Method]>); 5] = [
        ("md5,scram-sha-256", Some(&[Md5, Scram])),
        ("!none,!password", Some(&[Md5, Scram, Gss, Sspi, Oauth])),
        ("none", Some(&[None])),
        ("md5,!none", Option::None),
        ("scram", Option::None),
    ];
    for (list, wanted) in cases {
        assert_eq!(methods(Some(list)).ok().as_deref(), wanted, "{list}");
    }
}
