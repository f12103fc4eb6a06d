"""What any part may need: messages, files, devices, parallel work and hashes."""
