ALTER TABLE sessions ADD COLUMN is_frozen BOOLEAN NOT NULL DEFAULT FALSE;

-- With `storage` in a bucket: the files of a session, a template or a warm sandbox. src/store/saved_files.rs describes them.
CREATE TABLE saved_files (
    id              TEXT PRIMARY KEY,
    key_id          TEXT NOT NULL,
    files           TEXT,  -- JSON
    checkpoint      TEXT,  -- JSON
    conversation    TEXT,
    working_copy    TEXT,
    workspace_bytes BIGINT NOT NULL DEFAULT 0,
    home_bytes      BIGINT NOT NULL DEFAULT 0,
    created_at      BIGINT NOT NULL
);

CREATE TABLE saved_roots (
    owner  TEXT NOT NULL REFERENCES saved_files (id) ON DELETE CASCADE,
    object BIGINT NOT NULL REFERENCES objects (seq),
    PRIMARY KEY (owner, object)
) WITHOUT ROWID;
CREATE INDEX saved_roots_by_object ON saved_roots (object);

CREATE TRIGGER saved_root_deleted AFTER DELETE ON saved_roots BEGIN
    INSERT INTO possible_garbage VALUES (old.object) ON CONFLICT DO NOTHING;
END;

-- It has a row if the database's objects are in a bucket, which holds the same id.
CREATE TABLE bucket (one INTEGER PRIMARY KEY CHECK (one = 1), id TEXT NOT NULL);
