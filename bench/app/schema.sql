CREATE TABLE bench_payments (
  id uuid PRIMARY KEY,
  amount numeric NOT NULL,
  currency text NOT NULL,
  recipient text NOT NULL,
  created_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE textbook_keys (
  key text COLLATE "C" PRIMARY KEY,
  fingerprint text NOT NULL,
  expires_at timestamptz NOT NULL,
  status smallint,
  location text,
  body text
);
CREATE INDEX ON textbook_keys (expires_at);
