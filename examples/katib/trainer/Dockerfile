FROM docker.io/library/python:3.12-slim
COPY trainer.py /app/
CMD ["python3", "/app/trainer.py"]
