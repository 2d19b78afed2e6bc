"""The checker, which parses a change with Airflow's own parser before the agent publishes it.

Run it in Airflow's image, with the environment of the DAG processor:

    python /opt/airflow/dags/.dagagent/.checker.py

That file is a zipapp of this package. The agent builds it (`dagagent.checker.packaging`) and keeps it up to date.

The checker imports Airflow once (`server`), claims jobs from the shared volume (`job_queue`, `job`), and forks a worker
for each file (`scheduler`, `worker_factory`, `process`, `parser`). A copy of the dags directory at another path would
give wrong results for the many DAGs that read files by absolute path. The worker therefore parses the file at its real
path, and Python's file functions show the directory as it would be after the change (`patches`, `overlay`). Writes
are denied (`write_guard`, `landlock`). Subprocesses and native code bypass the overlay. If that may have happened, the
result is inconclusive (`diagnostics`), and does not reject the change. After the parse, the worker runs Airflow's
storage code without committing (`storage`).

Every module of this package must follow these rules:

- Run on Python 3.9, and import only the standard library, Airflow and Airflow's dependencies.
- Import the other modules by relative name, since the package has a different name in the zipapp.
- Import them at module level, since the agent can replace the zipapp while the checker runs.
- Import Airflow only inside a function, since the file functions must be patched first.
- Keep mutable state in an object that `main` creates, directly or indirectly, and not in a module or a class.
"""
