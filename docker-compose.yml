name: payments

services:
  payments:
    build: .
    init: true
    restart: unless-stopped
    stop_grace_period: 30s
    ports:
      - 127.0.0.1:${PORT:-3000}:3000
    environment:
      DATABASE_URL: postgres://payments@postgres/payments
      # The password stays out of the URL, where characters such as / and # would have to be escaped.
      PGPASSWORD: ${POSTGRES_PASSWORD:-payments}
      REDIS_URL: redis://redis
      # Safe only while the port above stays on loopback. API_KEYS, when set, takes precedence.
      ALLOW_ANONYMOUS: "true"
      # Passed through from the shell or from .env.
      API_KEYS:
      IDEMPOTENCY_STORE:
      IDEMPOTENCY_TTL_MS:
      IDEMPOTENCY_LEASE_MS:
      IDEMPOTENCY_WAIT_MS:
      IDEMPOTENCY_ENCRYPTION_KEYS:
      DATABASE_POOL_SIZE:
      LOG_LEVEL:
    depends_on:
      postgres:
        condition: service_healthy
      redis:
        condition: service_healthy

  postgres:
    image: postgres:17-alpine
    restart: unless-stopped
    environment:
      POSTGRES_USER: payments
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-payments}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the server that runs during first-time set-up listens only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=payments]
      interval: 2s
      retries: 30

  redis:
    image: redis:7-alpine
    restart: unless-stopped
    command: [redis-server, --appendonly, "yes", --maxmemory, 512mb, --maxmemory-policy, noeviction]
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      retries: 30

volumes:
  postgres:
  redis:
