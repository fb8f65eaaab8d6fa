-- Times are Unix milliseconds. `seq` gives the order of creation. Columns marked JSON hold types of src/turn/.

CREATE TABLE sessions (
    seq          INTEGER PRIMARY KEY,
    id           TEXT NOT NULL UNIQUE,
    key_id       TEXT NOT NULL,
    name         TEXT,
    profile      TEXT NOT NULL,
    pinned_model TEXT,
    parent_id    TEXT,
    workspace    TEXT,             -- JSON; set if the user named one
    metadata     TEXT,             -- JSON
    issue        TEXT,
    environment  TEXT,             -- JSON; set for a session with no agent, in place of its profile's
    holder       BIGINT,           -- set while a `moorage mcp` holds it, not the gateway: its directory below mcp/
    copying      BOOLEAN NOT NULL DEFAULT FALSE,  -- a fork that is not whole yet
    one_shot     BOOLEAN NOT NULL,
    own_tools    BOOLEAN NOT NULL,
    created_at   BIGINT NOT NULL,

    state        TEXT NOT NULL,
    model        TEXT,
    exit         TEXT,             -- JSON
    stopped_by   TEXT,
    started_at   BIGINT,
    used_at      BIGINT NOT NULL,
    head         TEXT,             -- the turn from which the conversation goes on
    last         TEXT,             -- the newest turn, however it ended
    turns        BIGINT NOT NULL,
    events       BIGINT NOT NULL,
    journal      BIGINT NOT NULL,  -- the last entry stored from the present runner
    touched      BOOLEAN NOT NULL,
    marked       BOOLEAN NOT NULL,
    usage        TEXT NOT NULL,    -- JSON

    servers      TEXT,             -- JSON; the MCP servers and their last lines when the sandbox stopped
    logs         TEXT              -- JSON; the terminal's last lines when the sandbox stopped
);
CREATE UNIQUE INDEX sessions_by_name ON sessions (name, key_id) WHERE name IS NOT NULL;
CREATE INDEX sessions_by_key ON sessions (key_id, seq);
CREATE INDEX sessions_live ON sessions (seq) WHERE state <> 'stopped';
CREATE INDEX sessions_one_shot ON sessions (seq) WHERE one_shot;
CREATE INDEX sessions_copying ON sessions (seq) WHERE copying;
CREATE INDEX sessions_by_use ON sessions (used_at) WHERE name IS NULL AND (workspace IS NULL OR environment IS NOT NULL);

-- The turns of a session form a tree. A row with number 0 is no turn: it holds a history that the session was given.
CREATE TABLE turns (
    seq        INTEGER PRIMARY KEY,
    id         TEXT NOT NULL UNIQUE,
    session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    number     BIGINT NOT NULL,
    parent_id  TEXT,
    copy_of    TEXT,               -- the id by which the runner knows it, if that is another
    model      TEXT,
    created_at BIGINT NOT NULL,
    scope      TEXT NOT NULL,      -- JSON
    trace      TEXT NOT NULL,      -- JSON
    point      BLOB,               -- what a history that ends here looks up
    tail       BLOB,               -- the same for one that has been trimmed
    request    BLOB,               -- what a retry looks up
    body       BLOB,
    touched    BOOLEAN NOT NULL,   -- whether the workspace could have changed by its end
    delivered  BOOLEAN NOT NULL DEFAULT FALSE,
    kept       BIGINT,             -- how much of the reply the client has, if not all
    outcome    TEXT,               -- JSON; null while it runs
    metadata   TEXT                -- JSON
);
CREATE INDEX turns_by_session ON turns (session_id, number);
CREATE INDEX turns_by_point ON turns (point, seq) WHERE point IS NOT NULL;
CREATE INDEX turns_by_tail ON turns (tail, seq) WHERE tail IS NOT NULL;
CREATE INDEX turns_by_request ON turns (request, seq) WHERE request IS NOT NULL;

-- The large parts of a turn, apart so that routing and updates never carry them.
CREATE TABLE turn_inputs (
    turn_id  TEXT PRIMARY KEY REFERENCES turns (id) ON DELETE CASCADE,
    messages TEXT NOT NULL,        -- JSON
    trail    TEXT,                 -- JSON; the exchanges of a given history
    envelope TEXT                  -- JSON; set for a stored response
);

CREATE TABLE tips (
    seq        INTEGER PRIMARY KEY,
    digest     BLOB NOT NULL,
    session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    turn_id    TEXT NOT NULL
);
CREATE INDEX tips_by_digest ON tips (digest, seq);
CREATE INDEX tips_by_session ON tips (session_id);

CREATE TABLE events (
    session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    number     BIGINT NOT NULL,
    turn_id    TEXT,
    created_at BIGINT NOT NULL,
    event      TEXT NOT NULL,      -- JSON
    PRIMARY KEY (session_id, number)
);
CREATE INDEX events_by_turn ON events (turn_id, number) WHERE turn_id IS NOT NULL;

CREATE TABLE keys (
    seq        INTEGER PRIMARY KEY,
    id         TEXT NOT NULL UNIQUE,
    name       TEXT NOT NULL,
    hash       BLOB NOT NULL UNIQUE,
    limits     TEXT NOT NULL,      -- JSON
    created_at BIGINT NOT NULL,
    revoked_at BIGINT
);
CREATE UNIQUE INDEX keys_by_name ON keys (name) WHERE revoked_at IS NULL;

-- As counted at the model proxy. `day` counts from 1970 in UTC.
CREATE TABLE key_usage (
    key_id        TEXT NOT NULL,
    day           BIGINT NOT NULL,
    calls         BIGINT NOT NULL,
    input_tokens  BIGINT NOT NULL,
    cached_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL,
    PRIMARY KEY (key_id, day)
);
