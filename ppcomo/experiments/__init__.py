"""The paper's studies: queues of trainings, and reports on finished runs."""
