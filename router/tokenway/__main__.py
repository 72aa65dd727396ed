from tokenway.cli import main

raise SystemExit(main())
