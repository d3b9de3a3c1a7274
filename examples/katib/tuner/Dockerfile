FROM docker.io/library/python:3.12-slim
COPY tuner.py /app/
CMD ["python3", "/app/tuner.py"]
