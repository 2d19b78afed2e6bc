"""Determines the parse status of each file from what Airflow reports.

`service` is the entry point, and `view`, `waiter`, `cache` and `dag_inventory` serve the rest of the agent. The other
modules form three layers:

- Evaluation, without I/O: `revision`, `snapshot`, `progress`, `task_comparison`, `evaluator`, `file_status`,
  `transitions` and `dag_attribution`.
- State: `tracker` is the only writer of the file statuses and of the snapshot.
- Polling: `poller` runs the loop, `poll_schedule` decides what is due from `poll_history`, and `parse_requests`,
  `fetcher` and `verifier` send the requests.
"""
