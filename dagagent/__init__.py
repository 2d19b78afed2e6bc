"""Upload a DAG to Apache Airflow and get its parse status in the same call."""

__version__ = "0.5.0"
