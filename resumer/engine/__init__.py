"""The Supervisor's collaborators. Each does one of the things that it decides on."""
