version: v2
lint:
  use:
    - STANDARD
  except:
    # Generate and StreamGenerate share their messages.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
  ignore:
    # gRPC fixed these names.
    - grpc/health
breaking:
  use:
    - FILE
  ignore:
    # It is internal, and has a version number instead.
    - tandem/v1/worker.proto
