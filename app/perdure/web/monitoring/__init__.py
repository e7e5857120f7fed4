"""What a server reports about itself: readiness and Prometheus metrics."""
