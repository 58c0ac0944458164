from shepherd.cli.main import main

raise SystemExit(main())
