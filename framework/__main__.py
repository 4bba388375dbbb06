from framework.cli.main import main

raise SystemExit(main())
