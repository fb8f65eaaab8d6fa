-- A large value of `turn_inputs.messages`, `turn_inputs.envelope` or `events.event` is written here first, a piece at a
-- time, so that no write keeps others waiting. That column then holds its name, which starts with `@`, and not the JSON.
CREATE TABLE wholes (
    name       TEXT PRIMARY KEY,
    session_id TEXT REFERENCES sessions (id) ON DELETE SET NULL  -- set while a row of that session names it
);
CREATE INDEX wholes_by_session ON wholes (session_id);

CREATE TABLE pieces (
    whole  TEXT NOT NULL REFERENCES wholes (name),
    number BIGINT NOT NULL,
    piece  TEXT NOT NULL,
    UNIQUE (whole, number)
);
