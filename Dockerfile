FROM node:22-bookworm-slim AS manifests
WORKDIR /app
COPY package.json package-lock.json ./
COPY deploy/package.json deploy/

FROM manifests AS build
RUN npm ci --ignore-scripts
COPY tsconfig.json app.ts server.ts ./
COPY lib lib
COPY plugins plugins
COPY routes routes
RUN npm run build

FROM manifests AS dependencies
RUN npm ci --omit=dev --ignore-scripts

FROM node:22-bookworm-slim
ENV NODE_ENV=production HOST=0.0.0.0 PORT=3000 DATA_DIR=/data
WORKDIR /app
RUN install -d -o node -g node -m 700 /data
COPY --from=dependencies /app ./
COPY --from=build /app/dist dist
USER node
EXPOSE 3000
HEALTHCHECK --interval=5s --timeout=4s --start-period=30s \
  CMD ["node", "-e", "fetch(`http://127.0.0.1:${process.env.PORT}/ready`).then(r => process.exit(r.ok ? 0 : 1))"]
# Not `npm start`: the service must receive SIGTERM itself.
CMD ["node", "dist/server.js"]
