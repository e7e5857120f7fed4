#!/bin/sh
# Creates or upgrades Temporal's two databases. It is idempotent.
set -eu

migrate_database() {
    tool="temporal-sql-tool --plugin postgres12 --ep postgres -p 5432 -u perdure --db $1"
    $tool create
    $tool setup-schema -v 0.0
    $tool update-schema -d "/etc/temporal/schema/postgresql/v12/$2/versioned"
}

migrate_database temporal temporal
migrate_database temporal_visibility visibility
