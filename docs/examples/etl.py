"""A small DAG to upload."""

from airflow.sdk import dag, task


@dag(schedule=None)
def etl():
    @task
    def extract() -> list[int]:
        return [1, 2, 3]

    @task
    def load(rows: list[int]) -> None:
        print(f"loaded {len(rows)} rows")

    load(extract())


etl()
