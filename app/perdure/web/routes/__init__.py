"""One router per resource. A route function's name is its OpenAPI `operationId`, unless it sets `operation_id`."""
