"""The clients, their resources, and the wiring of the services behind them."""
