from samerun.cli.main import main

raise SystemExit(main())
