-- What one gateway keeps in memory about its keys, and replicas must share.

-- The requests of the last minute, for keys with `requests_per_minute`. A crash of the server only resets the counts.
CREATE UNLOGGED TABLE key_requests (
    key_id  TEXT COLLATE "C" NOT NULL,
    number  BIGINT NOT NULL,
    made_at TIMESTAMPTZ NOT NULL,
    PRIMARY KEY (key_id, number)
);
CREATE INDEX key_requests_by_time ON key_requests (key_id, made_at);

-- Counts a request and returns NULL, or else returns the milliseconds until one is allowed.
CREATE FUNCTION count_request(of_key TEXT, per_minute BIGINT) RETURNS BIGINT LANGUAGE plpgsql AS $$
DECLARE
    minute_ago TIMESTAMPTZ;
    newest BIGINT;
    oldest_at TIMESTAMPTZ;
BEGIN
    PERFORM pg_advisory_xact_lock('key_requests'::REGCLASS::OID::INTEGER, hashtext(of_key));
    minute_ago := clock_timestamp() - INTERVAL '1 minute';
    SELECT coalesce(max(number), 0) INTO newest FROM key_requests WHERE key_id = of_key;
    SELECT made_at INTO oldest_at FROM key_requests WHERE key_id = of_key AND number = newest + 1 - per_minute;
    IF oldest_at > minute_ago THEN
        RETURN extract(EPOCH FROM oldest_at - minute_ago) * 1000;
    END IF;
    DELETE FROM key_requests WHERE key_id = of_key AND made_at <= minute_ago;
    INSERT INTO key_requests VALUES (of_key, newest + 1, clock_timestamp());
    RETURN NULL;
END $$;

-- The sums of `usage`, so that checking a key's budget reads a row for each day, however many sessions it has had.
CREATE TABLE key_days (
    key_id TEXT COLLATE "C" NOT NULL,
    day    BIGINT NOT NULL,
    tokens BIGINT NOT NULL,
    cost   BIGINT NOT NULL,
    PRIMARY KEY (key_id, day)
);
INSERT INTO key_days SELECT key_id, day, sum(input_tokens + output_tokens), sum(cost) FROM usage GROUP BY key_id, day;

CREATE FUNCTION add_to_key_day() RETURNS TRIGGER LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO key_days VALUES (
        NEW.key_id,
        NEW.day,
        NEW.input_tokens + NEW.output_tokens - coalesce(OLD.input_tokens + OLD.output_tokens, 0),
        NEW.cost - coalesce(OLD.cost, 0)
    ) ON CONFLICT (key_id, day) DO UPDATE
        SET tokens = key_days.tokens + excluded.tokens, cost = key_days.cost + excluded.cost;
    RETURN NULL;
END $$;
CREATE TRIGGER add_to_key_day AFTER INSERT OR UPDATE ON usage FOR EACH ROW EXECUTE FUNCTION add_to_key_day();

-- The live sessions of keys with `max_sessions`, and those that wait to be. src/capacity/shares.rs reads the queue.
CREATE TABLE key_slots (
    replica_id TEXT COLLATE "C" NOT NULL REFERENCES replicas (id) ON DELETE CASCADE,
    number     BIGINT NOT NULL,
    seq        BIGINT GENERATED ALWAYS AS IDENTITY,
    key_id     TEXT COLLATE "C" NOT NULL,
    state      TEXT NOT NULL,  -- waiting, busy, idle or leaving
    since      TIMESTAMPTZ NOT NULL,
    PRIMARY KEY (replica_id, number)
);
CREATE INDEX key_slots_by_key ON key_slots (key_id, seq);

-- Only the ticket itself decrypts its `content`.
CREATE TABLE tickets (
    seq        BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    hash       BYTEA NOT NULL UNIQUE,
    kind       TEXT COLLATE "C" NOT NULL,
    key_id     TEXT COLLATE "C" NOT NULL,
    content    BYTEA NOT NULL,
    expires_at TIMESTAMPTZ NOT NULL
);
CREATE INDEX tickets_by_key ON tickets (key_id, kind, seq);
CREATE INDEX tickets_by_time ON tickets (expires_at);
