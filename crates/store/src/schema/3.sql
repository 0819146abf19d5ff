-- Whom an identity provider knows a user as.
CREATE TABLE subjects (
    issuer TEXT NOT NULL,
    subject TEXT NOT NULL,
    user INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
    managed TEXT NOT NULL, -- a JSON object: which of her rights the provider last decided
    as_of INTEGER NOT NULL, -- when it said so, in seconds since 1970
    PRIMARY KEY (issuer, subject),
    UNIQUE (user, issuer)
) STRICT;

-- A session that a provider vouches for.
CREATE TABLE grants (
    session INTEGER PRIMARY KEY REFERENCES sessions ON DELETE CASCADE,
    issuer TEXT NOT NULL,
    subject TEXT NOT NULL,
    id_token TEXT NOT NULL,
    refresh_token TEXT,
    due INTEGER NOT NULL, -- when to refresh it
    last INTEGER NOT NULL -- when it ends, however often it is refreshed
) STRICT;
CREATE INDEX grants_by_due ON grants (due) WHERE refresh_token IS NOT NULL;

-- A provider's access tokens that have been verified.
CREATE TABLE access_tokens (
    digest BLOB PRIMARY KEY,
    user INTEGER NOT NULL REFERENCES users ON DELETE CASCADE,
    expires INTEGER NOT NULL
) STRICT;
CREATE INDEX access_tokens_by_user ON access_tokens (user, expires);
CREATE INDEX access_tokens_by_expiry ON access_tokens (expires);
