-- One run of a gateway. Deleting the row drops its locks, frees its leases and ends its right to write.
CREATE TABLE replicas (
    id          TEXT COLLATE "C" PRIMARY KEY,
    seq         BIGINT GENERATED ALWAYS AS IDENTITY,
    address     TEXT NOT NULL,
    certificate TEXT NOT NULL,
    token       TEXT NOT NULL,
    expires_at  TIMESTAMPTZ NOT NULL
);

CREATE SEQUENCE fences;

-- Which replica runs a session. A lease with no replica has been left behind, and waits to be adopted.
CREATE TABLE leases (
    session_id   TEXT COLLATE "C" PRIMARY KEY,
    replica_id   TEXT COLLATE "C" REFERENCES replicas (id) ON DELETE SET NULL,
    fence        BIGINT NOT NULL DEFAULT nextval('fences'),
    -- Where the session's sandbox is: in a Kubernetes cluster, or beside one data directory.
    site         TEXT NOT NULL,
    -- Whether it was left behind, and its session has not been recovered since.
    is_inherited BOOLEAN NOT NULL DEFAULT FALSE
);

CREATE INDEX leases_by_replica ON leases (replica_id, is_inherited);

-- These are rows, and not PostgreSQL's advisory locks, so that they outlast a connection and a restart of the server.
CREATE TABLE locks (
    replica_id   TEXT COLLATE "C" NOT NULL REFERENCES replicas (id) ON DELETE CASCADE,
    number       BIGINT NOT NULL,
    name         TEXT COLLATE "C" NOT NULL,
    is_exclusive BOOLEAN NOT NULL,
    PRIMARY KEY (replica_id, number)
);

CREATE INDEX locks_by_name ON locks (name);

-- A replica orders its own locks in memory, so only those of others can be in the way.
CREATE FUNCTION try_lock(taker TEXT, lock_number BIGINT, lock_name TEXT, wants_exclusive BOOLEAN) RETURNS BOOLEAN
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended(lock_name, 0));
    IF EXISTS (
        SELECT FROM locks WHERE name = lock_name AND replica_id <> taker AND (is_exclusive OR wants_exclusive)
    ) THEN
        RETURN FALSE;
    END IF;
    INSERT INTO locks VALUES (taker, lock_number, lock_name, wants_exclusive) ON CONFLICT DO NOTHING;
    RETURN TRUE;
END $$;
