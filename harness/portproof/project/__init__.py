"""A port folder: port.toml, the user's functions and the fixed inputs."""
