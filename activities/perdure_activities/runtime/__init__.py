"""The execution of steps: attempts, side effect claims, budgets, rate limits and template scopes."""
