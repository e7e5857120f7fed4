"""The embedded Temporal server, and the installation and supervision of background daemons."""
