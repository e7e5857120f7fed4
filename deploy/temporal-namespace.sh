#!/bin/sh
# Creates the namespace, and the search attribute that filters runs by flow in Temporal UI. It is idempotent.
set -eu

# The server opens its port before it can respond, and sees a new namespace only after a few seconds.
retry() {
    for _ in $(seq 60); do
        "$@" && return
        sleep 2
    done
    return 1
}

ensure_namespace() {
    temporal operator namespace describe --namespace default >/dev/null 2>&1 ||
        temporal operator namespace create --namespace default --retention 720h
}

retry ensure_namespace
retry temporal operator search-attribute create --namespace default --name PerdureFlow --type Keyword
