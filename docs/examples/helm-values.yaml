# Values for the official chart, apache-airflow/airflow, on Airflow 3. See docs/deployment.md for the commands.
# The agent and the checker run in the DAG processor's pod, so all three share the same mount of the dags volume.

# The chart sets these environment variables in every Airflow container. The extra containers below repeat them.
env:
  - {name: AIRFLOW__CORE__MIN_SERIALIZED_DAG_UPDATE_INTERVAL, value: "0"}
  - {name: AIRFLOW__DAG_PROCESSOR__REFRESH_INTERVAL, value: "2"}

dags:
  gitSync: {enabled: false}
  persistence:
    enabled: true
    accessMode: ReadWriteMany # The workers also mount this volume. Set storageClassName to a class with this mode.

dagProcessor:
  enabled: true
  replicas: 1
  extraContainers:
    - name: dagagent
      image: registry.example/dagagent:0.5.0 # Replace with the registry to which you pushed the image.
      ports: [{name: dagagent, containerPort: 1323}]
      env:
        - {name: AIRFLOW__CORE__MIN_SERIALIZED_DAG_UPDATE_INTERVAL, value: "0"}
        - {name: AIRFLOW__DAG_PROCESSOR__REFRESH_INTERVAL, value: "2"}
        - {name: DAGAGENT_AIRFLOW_URL, value: "http://{{ include `airflow.fullname` . }}-api-server:8080"}
        - {name: DAGAGENT_AIRFLOW_USERNAME, value: admin} # The chart's default user.
        - name: DAGAGENT_AIRFLOW_PASSWORD
          valueFrom: {secretKeyRef: {name: dagagent, key: airflow-password}}
        - name: _AIRFLOW_WWW_USER_PASSWORD
          valueFrom: {secretKeyRef: {name: dagagent, key: password}}
      volumeMounts: [{name: dags, mountPath: /opt/airflow/dags}]
      readinessProbe: {httpGet: {path: /health, port: 1323}}
      securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}

    # The checker needs the DAG processor's environment. Repeat any additional variables, secrets and mounts here.
    - name: dagagent-checker
      image: "{{ template `airflow_image` . }}"
      args:
        - bash
        - -c
        - f=/opt/airflow/dags/.dagagent/.checker.py; until [ -f $f ]; do sleep 1; done; exec python $f
      env:
        - {name: AIRFLOW__CORE__MIN_SERIALIZED_DAG_UPDATE_INTERVAL, value: "0"}
        - {name: AIRFLOW__DAG_PROCESSOR__REFRESH_INTERVAL, value: "2"}
        - name: AIRFLOW__DATABASE__SQL_ALCHEMY_CONN
          valueFrom: {secretKeyRef: {name: "{{ template `airflow_metadata_secret` . }}", key: connection}}
        - name: AIRFLOW__CORE__FERNET_KEY
          valueFrom: {secretKeyRef: {name: "{{ template `fernet_key_secret` . }}", key: fernet-key}}
      volumeMounts:
        - {name: dags, mountPath: /opt/airflow/dags}
        - {name: logs, mountPath: /opt/airflow/logs}
        - {name: config, mountPath: /opt/airflow/airflow.cfg, subPath: airflow.cfg, readOnly: true}
      securityContext: {allowPrivilegeEscalation: false}
