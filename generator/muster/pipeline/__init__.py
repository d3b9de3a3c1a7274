"""What surrounds a run's lanes: building images, bringing clusters up, `prepare` and `teardown`."""
