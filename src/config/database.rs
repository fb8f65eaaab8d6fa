//! The URL of a PostgreSQL database, which may hold a password.

use std::fmt;

use reqwest::Url;

/// What the driver reads from a URL's query. It would log any other parameter with its value, and then ignore it.
const PARAMETERS: &[&str] = &[
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
    "host",
    "hostaddr",
    "port",
    "dbname",
    "user",
    "password",
    "application_name",
    "options",
];

/// It is shown without its password and its query.
#[derive(Clone, PartialEq)]
pub struct Database(Url);

impl Database {
    pub const NOT_BUILT: &str =
        "this build of moorage cannot use PostgreSQL; install a package, or build it with `--features cluster`";

    /// The error never quotes `text`.
    pub fn parse(text: &str) -> Result<Self, String> {
        // A `/`, `?` or `#` in a password ends the part in which it belongs, and the rest would pass for harmless.
        let is_whole = |url: &Url| !url.path().contains('@') && url.fragment().is_none();
        // The form for a socket, USER@/NAME?host=DIRECTORY, is no URL without a host. The query's takes its place.
        let url = Url::parse(text.trim()).or_else(|_| Url::parse(&text.trim().replacen("@/", "@localhost/", 1)));
        let url = url.ok().filter(|url| matches!(url.scheme(), "postgres" | "postgresql"));
        let Some(mut url) = url.filter(|url| url.has_authority() && is_whole(url)) else {
            return Err(
                "`database` must have the form postgres://USER:PASSWORD@HOST/NAME, with any `/`, `?` or `#` in \
                        the password written as %2F, %3F or %23"
                    .into(),
            );
        };
        if url.query_pairs().any(|(name, _)| !PARAMETERS.contains(&&*name)) {
            return Err(format!("the query of `database` may only have these: {}", PARAMETERS.join(", ")));
        }
        let name = url.path().trim_end_matches('/').to_owned();
        url.set_path(&name);
        Ok(Self(url))
    }

    pub fn expose_url(&self) -> &str {
        self.0.as_str()
    }
}

impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut url = self.0.clone();
        // This fails only for a URL that can have no password.
        let _ = url.set_password(None);
        url.set_query(None);
        url.fmt(f)
    }
}

impl fmt::Debug for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_and_a_trailing_slash_are_understood() {
        let parse = |text| Database::parse(text).unwrap().expose_url().to_owned();
        assert_eq!(parse("postgres://ana:pw@/main?host=/run/db"), "postgres://ana:pw@localhost/main?host=/run/db");
        assert_eq!(parse("postgres://db/main/?sslmode=require"), "postgres://db/main?sslmode=require");
    }

    #[test]
    fn the_password_is_never_shown() {
        for url in ["postgres://ana:hunter2@db:5/main?sslmode=require", "postgresql://ana@db:5/main?password=hunter2"] {
            let database = Database::parse(url).unwrap();
            assert_eq!(database.expose_url(), url);
            assert!(format!("{database:?}").ends_with("://ana@db:5/main"));
        }
        for url in
            ["mysql://a:hunter2@db", "postgres://a:1/hunter2@db", "postgres://a:1?hunter2@db", "postgres:hunter2"]
        {
            assert!(!Database::parse(url).unwrap_err().contains("hunter2"), "{url}");
        }
    }
}
